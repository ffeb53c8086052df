import pytest

from rankd.clock import DAY
from rankd_training.online.announce import announce
from tests.loops import CONFIG, START, Shop, service_on


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture
def http(shop):
    with service_on(shop.clock, shop.settings) as client:
        yield client


def send(http, *events):
    return http.post("/v1/events", json={"events": events})


def test_the_reply_names_the_types_that_nothing_reads(shop, http):
    events = [{"type": type, "user_id": "u", "item_id": "a"} for type in ("Clicked", "click", "buy", "impression")]
    assert send(http, *events).json()["unread_types"] == ["clicked", "buy"]
    shop.configure(CONFIG + "[labels.buy]")
    shop.on_store(lambda store: announce(store, shop.config))
    assert send(http, *events).json()["unread_types"] == ["clicked"]
    assert send(http, *events[1:]).json() == {"stored": 0, "duplicates": 3, "ignored": 0}
    user = http.get("/v1/users/u").json()
    assert (user["events"], user["impressions"]) == ({"clicked": ["a"], "buy": ["a"]}, ["a"])


@pytest.mark.parametrize(("sizes", "field"), [([1, 10_001], "events[1].item_ids"), ([10_000] * 21, "events")])
def test_too_many_items_are_refused_and_nothing_is_stored(http, sizes, field):
    reply = send(http, *({"type": "click", "user_id": "u", "item_ids": list(range(size))} for size in sizes))
    assert (reply.status_code, reply.json()["field"]) == (413, field)
    assert http.get("/v1/users/u").status_code == 404


def test_timestamps_that_are_too_far_ahead_still_tell_events_apart(http):
    events = [{"type": "watch", "request_id": "r", "item_id": "a", "timestamp": START + k * DAY} for k in (1, 2)]
    assert [send(http, *events).json()["stored"] for _ in range(2)] == [2, 0]


def test_the_loop_learns_the_configs_own_event_types(shop, http):
    shop.configure(CONFIG.replace("[data]", '[data]\nevent_type = "action"\nimpression = "view"\nclick = "purchase"'))
    for k in range(20):
        about = {"user_id": f"u{k}", "request_id": f"r{k}"}
        shown, clicked = {"type": "view", "item_ids": [1, 2, 3]}, {"type": "click", "item_ids": [2, 3]}
        send(http, about | shown, about | clicked, about | {"type": "purchase", "item_id": 1})
    shop.clock.now += DAY
    (report,) = shop.retrain()
    assert (report["rows"], report["events"]["click_joined"]) == (60, 20)
    user = http.get("/v1/users/u0").json()
    assert (user["history"], user["events"]) == (["1"], {"other_click": ["2", "3"]})
