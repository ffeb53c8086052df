"""Users and items over HTTP: their ids, their limits, and a clock that was wrong."""

import asyncio
from urllib.parse import quote

import pytest

import rankd
from rankd.clock import DAY, HOUR, MINUTE
from rankd.settings import Settings
from rankd.store.feature_store import BATCH
from rankd.store.records import MAX_DEPTH, MAX_FEATURES, MAX_RECORD_BYTES, RecordWrite
from tests.loops import Clock, on, service_on


@pytest.fixture
def http(tmp_path, new_store):
    with service_on(clock := Clock(), settings := Settings(models=tmp_path / "models", store=new_store())) as http:
        http.clock, http.store = clock, settings.store
        yield http


def write(http, method, id, **features):
    return http.request(method, "/v1/users", json={"users": [{"id": id, "features": features}]})


def click(http, item, timestamp):
    events = [{"type": "click", "user_id": "u", "item_id": item, "timestamp": timestamp}]
    return http.post("/v1/events", json={"events": events}).json()["stored"]


IDS = [
    "a\nb",
    "a\r\nb",
    "a\u2028b",
    "/",
    "//a//",
    "a/",
    ".",
    "..",
    "a/../b",
    "%",
    "%2F",
    "%0A",
    "a ",
    "?#;",
    "\\",
    "é\t1",
]


def test_any_accepted_id_can_be_read_and_deleted(http):
    with rankd.Client(str(http.base_url), timeout=60) as client:
        for kind in ("user", "item"):
            put, get, delete = (getattr(client, name) for name in (f"put_{kind}s", f"get_{kind}", f"delete_{kind}"))
            assert put([{"id": id, "features": {"id": id}} for id in IDS]).stored == len(IDS)
            for id in IDS:
                assert get(id).features == {"id": id}
                delete(id)
                with pytest.raises(rankd.NotFound):
                    get(id)
    write(http, "PUT", "c\nd")
    assert [http.request(method, f"/v1/users/{quote('c\nd')}").status_code for method in ("GET", "DELETE")] == [
        200,
        204,
    ]


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def test_a_record_over_a_limit_is_refused_with_its_whole_request(http):
    wide = {str(k): k for k in range(MAX_FEATURES + 1)}
    for features in ({"text": "x" * MAX_RECORD_BYTES}, wide, {"deep": nested(MAX_DEPTH + 1)}):
        refused = http.put("/v1/items", json={"items": [{"id": "a"}, {"id": "b", "features": features}]})
        assert (refused.status_code, refused.json()["field"]) == (413, "items[1].features")
    assert http.get("/v1/items/a").status_code == 404
    assert write(http, "PUT", "u", deep=nested(MAX_DEPTH), other=[[]]).is_success


@pytest.mark.parametrize("others", [1, BATCH + 1])
def test_patches_cannot_grow_a_record_past_the_limit(http, others):
    half = "x" * (MAX_RECORD_BYTES // 2)
    write(http, "PUT", "u", a=half).raise_for_status()
    users = [*({"id": k, "features": {"a": 1}} for k in range(others)), {"id": "u", "features": {"b": half}}]
    refused = http.patch("/v1/users", json={"users": users})
    assert (refused.status_code, refused.json()["field"]) == (413, f"users[{others}].features")
    assert (http.get("/v1/users/0").status_code, list(http.get("/v1/users/u").json()["features"])) == (404, ["a"])


def test_a_record_stored_before_the_limit_can_be_read_replaced_and_deleted(http):
    large = {"text": "x" * 2 * MAX_RECORD_BYTES}
    on(http.store, lambda store: store.write("user", [RecordWrite(key, large, 1) for key in "uv"]))
    assert http.get("/v1/users/u").json()["features"] == large
    assert write(http, "PUT", "u", a=1).json()["stored"] == 1
    assert [http.request(method, "/v1/users/v").status_code for method in ("DELETE", "GET")] == [204, 404]


def test_a_large_write_lets_other_work_run_between_its_batches(tmp_path):
    async def work(store):
        await store.write("item", writes := [RecordWrite(str(k), {}, 1) for k in range(5 * BATCH)])
        again, turns = asyncio.create_task(store.write("item", writes)), 0
        while not again.done():
            await asyncio.sleep(0)
            turns += 1
        return turns

    assert on(str(tmp_path / "store.sqlite"), work) >= 5


@pytest.mark.parametrize("wrong", ["PUT", "PATCH", "DELETE"])
@pytest.mark.parametrize("ahead", [DAY, 365 * DAY])
def test_later_writes_and_events_win_once_the_clock_has_healed(http, wrong, ahead):
    write(http, "PUT", "u", a="first")
    click(http, "before", before := http.clock.now)
    http.clock.now += ahead
    (http.delete("/v1/users/u") if wrong == "DELETE" else write(http, wrong, "u", a="wrong")).raise_for_status()
    http.clock.now += 2000 - ahead
    assert (click(http, "replayed", before), click(http, "after", http.clock.now - 500)) == (wrong != "DELETE", 1)
    for method, wait in (("PATCH", 0), ("PUT", MINUTE), ("PATCH", ahead + HOUR)):
        http.clock.now += wait
        assert write(http, method, "u", a=wait).json()["stored"] == 1
        user = http.get("/v1/users/u").json()
        assert (user["features"], user["history"][-1]) == ({"a": wait}, "after")
