import pytest

from rankd.errors import RankdError
from rankd.registry.versions import ModelRegistry
from tests.bundles.damage import DAMAGE, republish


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
