import numpy as np
import pytest
import torch

from rankd import InvalidRequest, Ranker
from rankd_training.fit.stage import tensors
from rankd_training.jobs.load import load
from rankd_training.layers.hooks import hook_points, record_activations


@pytest.fixture(scope="module")
def ranker(site, tmp_path_factory):
    load(site.config, store := str(tmp_path_factory.mktemp("explain") / "store.sqlite"))
    with Ranker(site.models, store, precision="float32") as ranker:
        yield ranker


def test_it_tells_the_values_used_and_changes_no_score(ranker):
    candidates = ["a100", {"id": "new", "features": {"topics": ["derby", "zzz"], "words": 5}}]
    request = {"user_id": "u7", "context": {"device": "watch"}, "history": ["a1", "a2"], "timestamp": 1}
    plain, told = ranker.rank(candidates, **request), ranker.rank(candidates, explain=True, **request)
    assert [(item.id, item.score) for item in plain.items] == [(item.id, item.score) for item in told.items]
    assert plain.explain is plain.items[0].explain is None
    statuses = {name: used.status for name, used in told.explain.features.items()}
    assert statuses == {"user_id": "known", "age": "known", "device": "unknown", "query": "missing"}
    assert told.explain.histories == {"click": ["a1", "a2"]}
    new, old = ({item.id: item.explain.features for item in told.items}[id] for id in ("new", "a100"))
    assert [new[name].status for name in ("item_id", "topics", "words", "title")] == [
        "unknown",
        "partly unknown",
        "known",
        "missing",
    ]
    assert (new["topics"].value, type(old["title"].value)) == (["derby", "zzz"], str)
    with pytest.raises(InvalidRequest, match="set top_k"):
        ranker.rank(range(600), explain=True)


@pytest.mark.parametrize("name", ["main", "din"])
def test_weights_and_attention_are_those_inside_the_network(site, ranker, name, monkeypatch):
    graph, seen = ranker._engine.models.served[name].bundle.graph, []
    monkeypatch.setattr(graph, "heads", lambda inputs, own=graph.heads: own(seen.append(inputs) or inputs))
    ids, history = ["a100", "a101", "a7"], ["a1", "a100", "a2"]
    found = {item.id: item.explain for item in ranker.rank(ids, model=name, history=history, explain=True).items}
    trainer = site.trained[name].trainer
    with torch.no_grad(), record_activations(hook_points(trainer.scorer, "attention", "field_weights")) as heard:
        trainer.scorer(trainer.whole_table(), tensors(seen[0]))
    inside = {tap.name: values[0] for tap, values in heard.items()}
    assert [entry.id for entry in found["a7"].attention] == history
    np.testing.assert_allclose(
        [[e.weight for e in found[id].attention] for id in ids], inside["attention"].flip(1), atol=1e-5
    )
    if name == "main":
        single = ["user.user_id", "user.age", "user.device", "user.query", "item.item_id", "item.section"]
        assert list(found["a7"].field_weights)[:6] == single
        np.testing.assert_allclose(
            [list(found[id].field_weights.values()) for id in ids], inside["field_weights"], atol=1e-5
        )


@pytest.mark.parametrize("name", ["main", "din"])
def test_a_contribution_is_what_the_score_loses_without_that_feature(ranker, name):
    request = {"user_id": "u7", "model": name, "timestamp": 1, "history": ["a1", "a2"]}
    request["context"] = {"device": "phone", "query": "derby final"}

    def scores(features=None, **changes):
        candidates = [{"id": id, "features": features} for id in ("a100", "a7")]
        return {item.id: item.score for item in ranker.rank(candidates, **request | changes).items}

    without = {
        "context.device": scores(context={"query": "derby final"}),
        "context.query": scores(context={"device": "phone"}),
        "user.age": scores(user={"age": None}),
        "history of click": scores(history=[]),
    } | {f"item.{field}": scores({field: None}) for field in ("section", "title", "published", "picture", "words")}
    for item in ranker.rank(["a100", "a7"], explain=True, **request).items:
        found = item.explain.contributions
        expected = {feature: item.score - others[item.id] for feature, others in without.items()}
        assert {feature: found[feature] for feature in without} == pytest.approx(expected, abs=1e-6)
        assert found["candidate.retrieval"] == 0
        assert list(map(abs, found.values())) == sorted(map(abs, found.values()), reverse=True)
        assert max(map(abs, expected.values())) > 1e-3
