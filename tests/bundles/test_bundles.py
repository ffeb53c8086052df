import numpy as np
import psutil
import pytest

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import BrokenBundle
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
