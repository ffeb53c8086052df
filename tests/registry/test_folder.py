import pytest

from rankd.registry.versions import ModelRegistry


def test_a_draft_is_invisible_and_leaves_nothing_when_it_fails(models):
    store, before = ModelRegistry(models), sorted(models.rglob("*"))
    with pytest.raises(ZeroDivisionError), store.draft("main") as draft:
        (draft / "model.onnx").touch()
        assert len(store.versions("main")) == 1
        raise ZeroDivisionError
    assert sorted(models.rglob("*")) == before


def test_a_new_version_is_the_newest_even_if_the_clock_went_back(models):
    store = ModelRegistry(models, lambda: 10**12)
    with store.draft("main") as draft:
        assert store.publish(draft) == store.versions("main")[-1]
