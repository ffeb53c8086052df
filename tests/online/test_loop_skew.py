"""A real server, both stores and the trainer, through several simulated hours."""

import numpy as np
import pytest

from rankd.bundles.bundle import Bundle
from rankd.clock import HOUR, MINUTE
from rankd.store.online_counters import OnlineCounters
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import PeriodSpan
from rankd_training.online.journal.reader import JournalReader
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import build_samples
from tests.loops import START, Shop, service_on
from tests.processes import eventually
from tests.sites import EVERY_TYPE

CONFIG = (
    '[data]\nlabel_window = "5m"\n[features.user]' + EVERY_TYPE.split("[features.user]")[1].split("[models.din]")[0]
)
CONFIG = CONFIG.replace("enabled = false", 'fields = ["section"]')


def settle(http, shop):
    """The worker has the counters of all that was sent, and its records of rankings are in the store."""
    engine = http.engine
    shop.on_store(lambda store: OnlineCounters(store).catch_up())
    cursor, _ = shop.on_store(lambda store: store.changes(None))
    eventually(lambda: engine.models._cursor == cursor and not engine.ranking_logger._waiting)


def item(random, number, now):
    words = ["final", "goal", "vote", "足球", "budget"]
    features = {
        "section": f"s{random.integers(3)}",
        "topics": random.choice(words, 2).tolist(),
        "title": " ".join(random.choice(words, 3)),
        "published": now - int(random.integers(10 * HOUR)),
        "picture": random.normal(size=3).tolist(),
        "words": int(random.integers(900)),
    }
    return {"id": f"a{number}", "features": {name: value for name, value in features.items() if random.random() < 0.9}}


def visit(http, random, newest, now):
    """A ranking and its events, with every kind of inline value now and then."""
    user = f"u{random.integers(8)}" if random.random() < 0.9 else None
    ids = [f"a{k}" for k in random.choice(newest + 2, 8, replace=False)]
    own = [
        {"retrieval": random.normal()} | ({"section": "s0", "words": None, "item_id": "a1"} if k == 0 else {})
        for k in range(6)
    ]
    request = {
        "user_id": user,
        "candidates": [{"id": i, "features": f} for i, f in zip(ids, own, strict=False)] + ids[6:],
    }
    request |= {"context": {"device": int(random.integers(2)), "query": "goal 足球", "age": 5}, "top_k": 6}
    for key, value in {"user": {"age": 99, "user_id": "u3"}, "history": ids[:3], "timestamp": now + HOUR}.items():
        request |= {key: value} if random.random() < 0.2 else {}
    ranking = http.post("/v1/rank", json=request).raise_for_status().json()
    shown, about = [found["id"] for found in ranking["items"]], {"user_id": user, "request_id": ranking["request_id"]}
    events = [about | {"type": "impression", "item_ids": shown, "positions": list(range(6))}]
    events += [
        about | {"type": "click", "item_id": id, "timestamp": now - int(random.integers(2)) * 50 * MINUTE}
        for id in shown
        if random.random() < 0.3
    ]
    return ranking, events


@pytest.mark.parametrize("kind", ["fibinet", "dsin"])
def test_every_training_row_reproduces_its_served_score(tmp_path, new_store, kind):
    shop, random, served = Shop(tmp_path, new_store(), CONFIG.replace("fibinet", kind)), np.random.default_rng(0), {}
    shop.settings.precision, clock = "float32", shop.clock
    with service_on(clock, shop.settings) as http:
        http.put("/v1/items", json={"items": [item(random, k, START) for k in range(10)]}).raise_for_status()
        for step in range(5 * 4):
            clock.now = START + step * 15 * MINUTE + 1
            changed = [item(random, k, clock.now) for k in (10 + step, random.integers(10 + step))]
            http.patch("/v1/items", json={"items": changed}).raise_for_status()
            http.put("/v1/users", json={"users": [{"id": f"u{step % 8}", "features": {"age": 20 + step}}]})
            if step == 9:
                http.delete("/v1/items/a3")
                http.post("/v1/events", json={"events": [{"type": "identify", "user_id": "u1", "anonymous_id": "u2"}]})
            settle(http, shop)
            clock.now += 1000
            visits = [visit(http, random, 10 + step, clock.now) for _ in range(12)]
            for ranking, _ in visits:
                served |= {(ranking["request_id"], i["id"]): (ranking["version"], i["score"]) for i in ranking["items"]}
            clock.now += 1000
            events = [event for _, events in visits for event in events]
            for _ in range(2):
                http.post("/v1/events", json={"events": list(random.permutation(events))}).raise_for_status()
            settle(http, shop)
            if step % 4 == 3:
                clock.now = START + (step + 1) * 15 * MINUTE
                (report,) = shop.retrain()
                assert (report["outcome"], report["rows"]) == ("published", 4 * 12 * 6)
                eventually(lambda new=report["version"]: http.get("/v1/models").text.count(new))
    reader, gaps = JournalReader(JournalFiles(tmp_path / ".rankd/journal")), []
    for start in range(START + HOUR, START + 5 * HOUR, HOUR):
        facts, _ = reader.read_period(PeriodSpan(start, start, start + HOUR, 5 * MINUTE))
        version, _ = served[facts.rows.select("request", "item").row(0)]
        bundle = Bundle(shop.settings.models / "main" / version, allow_int8=False)
        samples = build_samples(facts, bundle.schema, 0)
        scores = Batches(samples, bundle.schema, bundle.vocabulary).heads(np.arange(len(samples)), bundle.graph.heads)
        keys = facts.rows[samples.column("row")].select("request", "item").rows()
        gaps += [score[0] - served[key][1] for key, score in zip(keys, scores, strict=True)]
    assert len(gaps) == 4 * 4 * 12 * 6
    assert np.abs(gaps).max() < 1e-5
    assert np.std([score for _, score in served.values() if score]) > 0.02
