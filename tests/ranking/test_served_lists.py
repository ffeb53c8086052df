"""What a ranking leaves in the journal, and which of a request's values count."""

import asyncio

import msgspec
import numpy as np
import pytest

from rankd import Ranker
from rankd.ranking.engine import Engine
from rankd.ranking.messages import RankRequest
from rankd.settings import Settings
from rankd.store.journal import RANKINGS, RankingLog, decode_lines
from rankd.store.records import RecordWrite
from tests.loops import on
from tests.sites import END


def journalled(models, location, *requests):
    """Each request's ranking, its entry in the journal, and that entry's data."""
    with Ranker(models, location) as ranker:
        rankings = [ranker.rank(**request) for request in requests]
    entries = decode_lines(on(location, lambda store: store.read([RANKINGS], None, 10**8)).lines)
    inline = [msgspec.json.decode(entry.data, type=RankingLog) for entry in entries]
    return list(zip(rankings, entries, inline, strict=True))


def test_a_served_list_is_journalled_with_its_version_order_and_scores(site, new_store):
    candidates = [{"id": id, "features": {"retrieval": k}} for k, id in enumerate([" a1", 42.0, "a3", 7, "a100", "42"])]
    requests = [{"candidates": candidates, "top_k": 4}, {"candidates": [3, 1, 2], "model": "main"}]
    requests += [
        {"candidates": ["a1"], "request_id": id} for id in ('a "quoted"\nline', 10**30, "null", "twice", "twice")
    ]
    found = journalled(site.models, new_store(), *requests, {"candidates": []})
    for ranking, entry, inline in found:
        assert entry.items == [str(item.id).strip().removesuffix(".0") for item in ranking.items]
        assert np.frombuffer(entry.scores or b"", "<f4").tolist() == [item.score for item in ranking.items]
        assert (inline.model, inline.version) == ("main", site.trained["main"].version)
    assert [inline.named for _, _, inline in found[:3]] == [False, True, False]
    assert list(found[0][2].candidates) == found[0][1].items


def test_a_list_served_without_a_model_is_journalled_without_scores(tmp_path):
    ((_, entry, inline),) = journalled(tmp_path, str(tmp_path / "s.sqlite"), {"candidates": [3, 1, 3, 2], "top_k": 2})
    assert (entry.items, entry.scores, inline.version) == (["3", "1"], None, None)


def test_closing_during_a_write_to_the_journal_logs_each_list_once(tmp_path, new_store):
    async def run():
        engine = Engine(Settings(models=tmp_path, store=location))
        append, written, acknowledged = engine.store.backend.append, asyncio.Event(), asyncio.Event()

        async def slow_to_acknowledge(stream, lines):
            await append(stream, lines)
            written.set()
            await acknowledged.wait()

        engine.store.backend.append = slow_to_acknowledge
        await engine.start()
        await engine.rank(RankRequest(candidates=["a"], request_id="first"))
        await written.wait()
        await engine.rank(RankRequest(candidates=["a"], request_id="second"))
        closing = asyncio.create_task(engine.close())
        await asyncio.sleep(0)  # closing cancels the background jobs
        acknowledged.set()
        await closing

    location = new_store()
    asyncio.run(run())
    entries = decode_lines(on(location, lambda store: store.read([RANKINGS], None, 10**8)).lines)
    assert [entry.request for entry in entries] == ["first", "second"]


def test_only_the_head_of_a_huge_list_has_its_inline_features_journalled(site, tmp_path):
    candidates = [{"id": k, "features": {"retrieval": k % 7, "note": "x" * 1000}} for k in range(3000)]
    found = journalled(site.models, str(tmp_path / "store.sqlite"), *[{"candidates": candidates}] * 3)
    for _, entry, inline in found:
        assert (len(entry.items), len(entry.data) < 1_100_000) == (3000, True)
        assert list(inline.candidates) == entry.items[: len(inline.candidates)]
        assert len(inline.candidates) > 900


def test_a_value_on_the_wrong_side_is_ignored_and_journalled_on_its_own_side(site, tmp_path):
    on(
        location := str(tmp_path / "store.sqlite"),
        lambda store: store.write("user", [RecordWrite("u7", {"age": 77}, 1)]),
    )
    base = {"candidates": ["a1"], "user_id": "u7", "timestamp": END}
    sides = [{}, {"context": {"age": 17}}, {"context": {"age": "old"}}, {"user": {"device": "phone"}}]
    found = journalled(site.models, location, *(base | own for own in [*sides, {"user": {"age": 17}}]))
    scores = [ranking.items[0].score for ranking, _, _ in found]
    assert [score == scores[0] for score in scores] == [True, True, True, True, False]
    assert [ranking.ignored for ranking, _, _ in found] == [[], ["age"], ["age"], ["device"], []]
    assert "device" in found[3][0].missing
    assert [(inline.user, inline.context) for _, _, inline in found[1::2]] == [
        ({}, {"age": 17}),
        ({"device": "phone"}, {}),
    ]


@pytest.mark.parametrize("count", [1, 2, 513])
def test_a_time_feature_is_explained_as_known_whatever_the_number_of_candidates(site, tmp_path, count):
    candidates = [{"id": k, "features": {"published": END - 3_600_000, "retrieval": k}} for k in range(count)]
    with Ranker(site.models, tmp_path / "store.sqlite") as ranker:
        items = ranker.rank(candidates, timestamp=END, explain=True, top_k=512).items
    assert {item.explain.features["published"].status for item in items} == {"known"}
