import numpy as np
import polars as pl
import pytest

from rankd.clock import MINUTE
from rankd.settings import Settings
from rankd.store.online_counters import OnlineCounters
from tests.loops import Clock, on, service_on
from tests.processes import eventually, service
from tests.sites import EVERY_TYPE, fitted, write_files, write_site


def predictions(model):
    """torch's score for each test row, by its index in the file."""
    rows = model.samples.column("row")[model.samples.rows_of(model.split.test)]
    return dict(zip(rows.tolist(), model.trainer.scores(model.split.test), strict=True))


def read_events(folder):
    at = pl.col("timestamp").str.to_datetime(time_zone="UTC").dt.epoch("ms")
    return pl.read_csv(folder / "events.csv").with_row_index().with_columns(at=at)


def put_records(http, folder):
    for kind in ("item", "user"):
        rows = pl.read_csv(folder / f"{kind}s.csv").to_dicts()
        records = [{"id": row.pop(f"{kind}_id"), "features": row} for row in rows]
        http.put(f"/v1/{kind}s", json={f"{kind}s": records}).raise_for_status()


def send(http, rows, type):
    events = rows.select("user_id", "item_id", "request_id", "timestamp", type=pl.lit(type)).to_dicts()
    http.post("/v1/events", json={"events": events}).raise_for_status()


def score_gaps(http, name, shown, expected):
    first = shown.row(0, named=True)
    request = {key: first[key] for key in ("user_id", "timestamp")} | {"model": name}
    request["context"] = {key: first[key] for key in ("device", "query")}
    request["candidates"] = [
        {"id": id, "features": {"retrieval": x}} for id, x in shown.select("item_id", "retrieval").rows()
    ]
    served = {item["id"]: item["score"] for item in http.post("/v1/rank", json=request).json()["items"]}
    return [served[id] - expected[index] for index, id in shown.select("index", "item_id").rows()]


@pytest.mark.parametrize("name", ["main", "din"])
def test_http_scores_equal_those_that_training_computes_for_that_moment(site, new_store, name):
    """The site's traffic is played to an empty service as a backend would send it, and torch is the reference."""
    expected, events = predictions(site.trained[name]), read_events(site.folder)
    clicks, sent, gaps = events.filter(clicked=1), 0, []
    with service(models=site.models, store=new_store(), precision="float32") as http:
        put_records(http, site.folder)
        for shown in events.filter(pl.col("index").is_in(list(expected))).partition_by("request_id"):
            arrived = clicks.filter(pl.col("at") + MINUTE < shown["at"][0])[sent:]
            sent += len(arrived)
            send(http, arrived, "click")
            gaps += score_gaps(http, name, shown, expected)
    assert len(gaps) == len(expected) > 2000
    assert np.abs(gaps).max() < 1e-5


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """A small site's folder, and the predictions of its model, which reads counters."""
    write_site(folder := tmp_path_factory.mktemp("counting"), requests=200)
    config = write_files(folder, EVERY_TYPE.replace("enabled = false", 'fields = ["section"]'))
    return folder, predictions(fitted(config, models=folder / "models"))


def test_http_scores_equal_trainings_with_counters_too(counting, new_store):
    """Each event reaches the service when training takes it to have arrived."""
    (folder, expected), store, gaps = counting, new_store(), []
    events = read_events(folder)
    steps = [(rows["at"][0], "impression", rows) for rows in events.partition_by("request_id")]
    steps += [(rows["at"][0] + MINUTE, "click", rows) for rows in events.filter(clicked=1).partition_by("request_id")]
    steps += [(at, "ask", rows) for at, type, rows in steps if type == "impression" and rows["index"][0] in expected]
    clock = Clock(events["at"][0] - 1)

    async def count(store):
        await OnlineCounters(store).catch_up(["section"])
        return (await store.changes(None))[0]

    with service_on(clock, Settings(models=folder / "models", store=store, precision="float32")) as http:
        put_records(http, folder)
        on(store, count, clock)
        for clock.now, type, rows in sorted(steps, key=lambda step: step[:2]):
            if type == "ask":
                eventually(lambda: on(store, count, clock) == http.engine.models._cursor)
                gaps += score_gaps(http, "main", rows, expected)
            else:
                send(http, rows, type)
    assert len(gaps) == len(expected) == 200
    assert np.abs(gaps).max() < 1e-5
