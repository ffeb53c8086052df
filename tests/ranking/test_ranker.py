import asyncio
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankd import InvalidRequest, Ranker
from rankd.ranking.engine import Engine
from rankd.ranking.messages import RankRequest
from rankd.settings import Settings
from rankd.store.records import RecordWrite
from rankd_training.jobs.load import load
from tests.processes import eventually
from tests.sites import END

ITEMS = [f"a{k}" for k in range(200)]
USER = {"user_id": "u7", "context": {"device": "phone", "query": "derby"}, "timestamp": END}
LONG = {
    "id": "long",
    "features": {"title": "final goal derby coach " * 9, "topics": list("abcdefghijk"), "retrieval": 1},
}
POOL = [*ITEMS, LONG, *(f"new{k}" for k in range(312))]


@pytest.fixture(scope="module")
def store(site, tmp_path_factory):
    load(site.config, location := str(tmp_path_factory.mktemp("store") / "store.sqlite"))
    return location


@pytest.fixture(scope="module", params=["auto", "float32"])
def ranker(site, store, request):
    with Ranker(site.models, store, precision=request.param) as ranker:
        yield ranker


def scores(ranker, candidates, **request):
    return {item.id: item.score for item in ranker.rank(candidates, **USER | request).items}


@given(st.lists(st.sampled_from(POOL), min_size=1, max_size=40), st.sampled_from(["main", "din"]))
def test_score_does_not_depend_on_the_other_candidates(ranker, some, model):
    among_all, found = scores(ranker, POOL, model=model), scores(ranker, some, model=model)
    assert found == pytest.approx({id: among_all[id] for id in found}, abs=1e-6)


def test_score_does_not_depend_on_the_worker_or_its_cache(site, store):
    with Ranker(site.models, store) as one, Ranker(site.models, store, item_cache_mb=0.02) as cramped:
        expected = scores(one, ITEMS)
        parts = [ITEMS[start::7] for start in range(7)] * 4
        with ThreadPoolExecutor(4) as threads:
            for found in threads.map(lambda part: scores(cramped, part), parts):
                assert found == pytest.approx({id: expected[id] for id in found}, abs=1e-6)
        cache = cramped._engine.models.served["main"].items.cache
        assert 0 < len(cache) <= cache.capacity < 50


def test_ids_come_back_as_sent_once_each_and_ties_keep_their_order(ranker):
    sent = ["z", 42, "42", 42.0, 10**25 + 1, {"id": "007"}, 7, "z", True]
    for _ in range(2):  # cold, then cached
        found = [item.id for item in ranker.rank(sent).items]
        assert list(map(repr, found)) == ["'z'", "42", str(10**25 + 1), "'007'", "7", "True"]
        assert [item.id for item in ranker.rank(["42", "42.0", "7"]).items] == ["42", "7"]
        assert [item.id for item in ranker.rank(np.array([7, 42, 7])).items] == [7, 42]


def test_top_k_is_the_head_of_the_sorted_list(ranker):
    ranked = ranker.rank(ITEMS, **USER).items
    assert all(a.score >= b.score for a, b in itertools.pairwise(ranked))
    assert ranker.rank(ITEMS, top_k=3, **USER).items == ranked[:3]
    assert ranker.rank([]).items == []


def test_inline_values_hold_for_one_request_only(ranker):
    before = scores(ranker, ["a1"])
    assert (
        scores(ranker, [{"id": "a1", "features": {"section": "new", "published": END, "picture": [1, 2, 3]}}]) != before
    )
    assert scores(ranker, ["a1"], user={"age": 17}) != scores(ranker, ["a1"], user={"age": 77})
    assert scores(ranker, ["a1"], history=[]) != before
    assert scores(ranker, ["a1"]) == before


def test_an_inline_history_is_oldest_first(ranker):
    assert scores(ranker, ["a1"], history=ITEMS[:20]) == scores(ranker, ["a1"], history=ITEMS[14:20])
    assert scores(ranker, ["a1"], history=ITEMS[:20]) != scores(ranker, ["a1"], history=ITEMS[:6])


def test_the_reply_names_ignored_and_missing_features(ranker):
    ranking = ranker.rank(
        ["a1", {"id": "a2", "features": {"colour": 1, "retrieval": 1}}], context={"device": 1, "os": 2}
    )
    assert (ranking.ignored, ranking.missing) == (["colour", "os"], ["query", "retrieval"])


def test_a_bad_value_raises_with_its_field(ranker):
    with pytest.raises(InvalidRequest) as caught:
        ranker.rank(["a1", "a1", {"id": "a2", "features": {"words": "many"}}])
    assert caught.value.field == "candidates[2].features.words"


def with_engine(site, location, work):
    async def run():
        engine = Engine(Settings(models=site.models, store=location))
        await engine.models.follow_feed()
        await engine.models.refresh()

        async def score():
            return (await engine.rank(RankRequest(candidates=["a1"], **USER))).items[0].score

        await work(engine, score)
        await engine.close()

    asyncio.run(run())


def test_a_write_during_a_read_does_not_leave_the_old_value_cached(site, new_store):
    async def work(engine, score):
        read = engine.store.items

        async def overtaken(keys, **_):
            old = await read(keys)
            await engine.store.write("item", [RecordWrite("a1", {"section": "sport"}, 1)])
            await engine.models.follow_feed()
            engine.store.items = read
            return old

        engine.store.items = overtaken
        assert await score() != await score()

    with_engine(site, new_store(), work)


def test_a_gap_in_the_feed_clears_the_cache(site, new_store):
    async def work(engine, score):
        await score()
        await engine.models.follow_feed()
        assert len(engine.models.served["main"].items.cache) == 1
        engine.models._cursor = engine.models._cursor._replace(epoch="before the store was emptied")
        await engine.models.follow_feed()
        assert len(engine.models.served["main"].items.cache) == 0

    with_engine(site, new_store(), work)


def test_a_stored_value_that_the_model_cannot_read_is_missing(site, new_store):
    async def work(engine, score):
        before = await score()
        await engine.store.write("item", [RecordWrite("a1", {"words": "many", "picture": [1], "section": [[]]}, 1)])
        await engine.store.write("user", [RecordWrite("u7", {"age": "old"}, 1)])
        await engine.models.follow_feed()
        assert await score() == before

    with_engine(site, new_store(), work)


def test_a_removed_model_goes_unless_it_is_the_last(models, tmp_path):
    with Ranker(models, tmp_path / "store.sqlite") as ranker:
        (models / "main").rename(models / "renamed")
        eventually(lambda: ranker.rank(["a"]).model == "renamed")
        shutil.rmtree(models)
        ranker._run(ranker._engine.models.refresh())
        assert ranker.rank(["a"]).model == "renamed"
