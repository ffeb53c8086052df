"""Large bodies are validated in slices. Turns of the event loop are counted, so the machine's speed does not matter."""

import asyncio
import json
import math

import pytest

from rankd.api.bodies import LARGE, validate
from rankd.errors import InvalidRequest
from rankd.ingest.messages import Events, Items
from rankd.ranking import inline
from rankd.ranking.engine import Engine
from rankd.ranking.messages import RankRequest, validated
from rankd.settings import Settings
from tests.processes import service

TITLE = 'a "long", [title] with NaN \\ 足球 ' * 10
RECORDS = [{"id": k, "features": {"title": f"{k} {TITLE}", "words": k}} for k in range(2000)]
BODIES = [
    (RankRequest, {"top_k": 3, "candidates": [*RECORDS, 10**30, "a"], "history": list(range(50_000)), "user_id": 7}),
    (RankRequest, {"candidates": [1], "history": list(range(100_000))}),
    (Items, {"items": RECORDS}),
    (Items, {"items": [*RECORDS, {"id": "odd", "features": {"a": math.nan, "b": [-math.inf, math.inf]}}]}),
    (Events, {"events": [{"type": "click", "user_id": k, "item_id": k} for k in range(10_000)]}),
]


async def with_turns(work):
    """Its result, and how often another task could run meanwhile."""
    task, turns = asyncio.ensure_future(work), 0
    while not task.done():
        await asyncio.sleep(0)
        turns += 1
    return task.result(), turns


@pytest.mark.parametrize(("kind", "body"), BODIES)
def test_a_large_body_is_read_in_slices_to_the_same_result(kind, body):
    data = bytearray(json.dumps(body, indent=1).encode())
    found, turns = asyncio.run(with_turns(validate(kind, data)))
    assert repr(found) == repr(kind.model_validate_json(data))
    assert turns > len(data) / 50_000 > LARGE / 50_000


@pytest.mark.parametrize(
    ("kind", "body", "field"),
    [
        (Items, json.dumps({"items": [*RECORDS, {"id": []}]}), "items[2000].id"),
        (Items, json.dumps({"items": [*RECORDS, 5]}), "items[2000]"),
        (Items, json.dumps({"items": RECORDS, "itmes": RECORDS}), "itmes"),
        (Items, json.dumps({"items": {"a": RECORDS}}), "items"),
        (Items, json.dumps({"items": RECORDS})[:-1], "body"),
        (Items, json.dumps(RECORDS), "body"),
        (RankRequest, json.dumps({"candidates": [*RECORDS, {"id": 1, "x": 1}]}), "candidates[2000].x"),
        (RankRequest, json.dumps({"candidates": RECORDS, "top_k": 0}), "top_k"),
        (RankRequest, json.dumps({"candidates": [], "context": RECORDS}), "context"),
        (RankRequest, json.dumps({"history": list(range(100_000))}), "candidates"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_error_in_a_large_body_reads_as_it_does_without_slices(kind, body, field):
    with pytest.raises(InvalidRequest) as sliced:
        asyncio.run(validate(kind, bytearray(body.encode())))
    with pytest.raises(InvalidRequest) as whole:
        validated(kind.model_validate_json, body)
    assert (sliced.value.field, str(sliced.value)) == (field, str(whole.value))


def test_long_inline_titles_are_encoded_in_slices_to_the_same_scores(site, tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(inline, "parse", lambda f, values, own=inline.parse: own(f, parsed.append(values) or values))

    async def run():
        await (engine := Engine(Settings(models=site.models, store=str(tmp_path / "store.sqlite")))).start()
        try:
            together = await engine.rank(RankRequest(candidates=RECORDS, timestamp=1))
            alone = await engine.rank(RankRequest(candidates=RECORDS[::250], timestamp=1))
            with pytest.raises(InvalidRequest, match=r"candidates\[2000\].features.title"):
                await engine.rank(RankRequest(candidates=[*RECORDS, {"id": "a", "features": {"title": {}}}]))
        finally:
            await engine.close()
        return ({item.id: item.score for item in ranking.items} for ranking in (together, alone))

    together, alone = asyncio.run(run())
    assert alone == pytest.approx({id: together[id] for id in alone}, abs=1e-6)
    assert max(len(json.dumps(values)) for values in parsed) < 50_000


def test_inline_values_over_their_limit_are_refused_by_name(models, tmp_path):
    with service(models=models, store=tmp_path / "store.sqlite") as http:
        for size in (70_000, 3_000_000):
            large = {"note": "x" * size}
            bodies = {side: {"candidates": [1], side: large} for side in ("user", "context")}
            bodies["candidates[2].features"] = {"candidates": [1, 1, {"id": 2, "features": large}]}
            for field, body in bodies.items():
                reply = http.post("/v1/rank", json=body)
                assert (reply.status_code, reply.json()["field"]) == (413, field)
        assert http.post("/v1/rank", json={"candidates": list(range(100_000))}).status_code == 413
        assert len(http.post("/v1/rank", json={"candidates": RECORDS}).json()["items"]) == len(RECORDS)
