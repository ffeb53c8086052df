import numpy as np
import pytest

from rankd.features.vocabulary import Vocabulary


@pytest.mark.parametrize("size", [0, 1, 2, 50, 20_000])
@pytest.mark.parametrize("span", [(0, 2**64), (0, 1000), (2**64 - 10**6, 2**64)], ids=["even", "low", "high"])
@pytest.mark.parametrize("asked", [5, 600])
def test_each_id_finds_its_own_row_however_the_ids_lie(size, span, asked):
    random = np.random.default_rng(size)
    own = np.unique(random.integers(*span, size, np.uint64))
    ends = np.array([0, 2**64 - 1], np.uint64)
    pool = np.concatenate(
        [own[:1], own[-1:], ends, random.permutation(own)[:300], random.integers(*span, 300, np.uint64)]
    )
    ids, row = random.choice(pool, (asked, 3)), {id: k + 9 for k, id in enumerate(own.tolist())}
    expected = [[row.get(id, k) for k, id in enumerate(three)] for three in ids.tolist()]
    assert Vocabulary(own, 9).rows(ids, np.arange(3, dtype=np.int32)).tolist() == expected
