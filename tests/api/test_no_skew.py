import numpy as np
import polars as pl
import pytest

from rankd.clock import MINUTE
from tests.processes import service


@pytest.mark.parametrize("name", ["main", "din"])
def test_http_scores_equal_those_that_training_computes_for_that_moment(site, new_store, name):
    """The site's traffic is played to an empty service as a backend would send it, and torch is the reference."""
    model = site.trained[name]
    rows = model.samples.column("row")[model.samples.rows_of(model.split.test)]
    expected = dict(zip(rows.tolist(), model.trainer.scores(model.split.test), strict=True))
    events = (
        pl.read_csv(site.folder / "events.csv")
        .with_row_index()
        .with_columns(at=pl.col("timestamp").str.to_datetime(time_zone="UTC").dt.epoch("ms"))
    )
    clicks, sent, gaps = events.filter(clicked=1), 0, []
    with service(models=site.models, store=new_store(), precision="float32") as http:
        for kind in ("item", "user"):
            records = [
                {"id": row.pop(f"{kind}_id"), "features": row}
                for row in pl.read_csv(site.folder / f"{kind}s.csv").to_dicts()
            ]
            http.put(f"/v1/{kind}s", json={f"{kind}s": records}).raise_for_status()
        for shown in events.filter(pl.col("index").is_in(list(expected))).partition_by("request_id"):
            first = shown.row(0, named=True)
            arrived = clicks.filter(pl.col("at") + MINUTE < first["at"])[sent:]
            sent += len(arrived)
            batch = arrived.select("user_id", "item_id", "request_id", "timestamp", type=pl.lit("click")).to_dicts()
            http.post("/v1/events", json={"events": batch}).raise_for_status()
            request = {key: first[key] for key in ("user_id", "timestamp")} | {"model": name}
            request["context"] = {key: first[key] for key in ("device", "query")}
            request["candidates"] = [
                {"id": id, "features": {"retrieval": x}} for id, x in shown.select("item_id", "retrieval").rows()
            ]
            served = {item["id"]: item["score"] for item in http.post("/v1/rank", json=request).json()["items"]}
            gaps += [served[id] - expected[index] for index, id in shown.select("index", "item_id").rows()]
    assert len(gaps) == len(expected) > 2000
    assert np.abs(gaps).max() < 1e-5
