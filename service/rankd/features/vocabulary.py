"""Which FeatureIDs have an embedding of their own."""

import numpy as np
from numpy.typing import NDArray

_MANY = 128  # with fewer ids, a binary search for each is quicker


class Vocabulary:
    """Sorted FeatureIDs. The one at position k owns row `first_row + k` of the embedding table."""

    def __init__(self, ids: NDArray[np.uint64], first_row: int) -> None:
        self.ids, self.first_row = ids, first_row

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self, ids: NDArray[np.uint64], unknown: NDArray[np.int32] | int) -> NDArray[np.int32]:
        """The row of each id, and `unknown` for ids that have none."""
        if not len(self.ids):
            return np.full(ids.shape, unknown, np.int32)
        positions = self.ids.searchsorted(ids) if ids.size < _MANY else self._interpolated(ids)
        known = self.ids.take(positions, mode="clip") == ids
        return np.where(known, positions + self.first_row, unknown).astype(np.int32)

    def _interpolated(self, ids: NDArray[np.uint64]) -> NDArray[np.intp]:
        """As `searchsorted`. Hashes lie evenly, so a few guesses come close; and all ids wait for memory together."""
        own, density = self.ids, len(self.ids) / 2**64
        at = (ids * density).astype(np.intp)
        for _ in range(4):
            at += ((ids - own.take(at, mode="clip")).view(np.int64) * density).astype(np.intp)
        at -= 7
        for step in (8, 4, 2, 1):
            at += (own.take(at + (step - 1), mode="clip") < ids) * step
        wrong = (own.take(at, mode="clip") < ids) | (own.take(at - 1, mode="clip") >= ids)
        at[wrong] = own.searchsorted(ids[wrong])
        return at
