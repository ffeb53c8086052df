import numpy as np
import psutil
import pytest

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import BrokenBundle
from rankd.errors import RankdError
from rankd.registry.versions import ModelRegistry
from tests.bundles.damage import DAMAGE, edit_manifest, republish


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_bundle_is_refused_with_the_reason(models, reason):
    with pytest.raises(BrokenBundle, match=reason):
        Bundle(models / "main" / republish(models, DAMAGE[reason]))


def test_a_worker_whose_int8_probes_are_off_uses_float32(models):
    def shift(folder):
        with np.load(folder / "probes.npz") as probes:
            arrays = {name: array + 0.02 if name.endswith("int8") else array for name, array in probes.items()}
        np.savez(folder / "probes.npz", **arrays)
        edit_manifest(folder)

    assert Bundle(models / "main" / republish(models, shift)).precision == "float32"


@pytest.mark.skipif(not psutil.LINUX, reason="memory maps are listed on Linux only")
def test_embeddings_and_vocabulary_are_memory_mapped(models):
    bundle = Bundle(folder := next((models / "main").iterdir()))
    assert len(bundle.vocabulary)
    assert {str(folder / "embeddings.npy"), str(folder / "vocabulary.npy")} <= {
        m.path for m in psutil.Process().memory_maps()
    }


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


def test_prune_spares_the_live_and_the_pinned_version(models):
    store = ModelRegistry(models)
    first, second, third = store.versions("main")[0], republish(models), republish(models)
    broken = republish(models, DAMAGE["probe"])
    store.pin("main", first)
    assert store.live("main") == first
    assert store.prune("main", 2) == [second]
    store.unpin("main")
    assert store.prune("main", 1) == [first]
    assert (store.versions("main"), store.live("main")) == ([third, broken], third)
    for version in (broken, "../main"):
        with pytest.raises(RankdError):
            store.pin("main", version)
