"""A model's vocabulary: the FeatureIDs that have an embedding of their own. unknown_ids.py deals with the rest."""

import numpy as np
from numpy.typing import NDArray

_MIN_IDS_TO_INTERPOLATE = 128  # with fewer ids, a binary search for each is quicker


class Vocabulary:
    """A sorted array of FeatureIDs. The one at position k owns row `first_row + k` of the embedding table."""

    def __init__(self, ids: NDArray[np.uint64], first_row: int) -> None:
        self.ids = ids
        self.first_row = first_row

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self, ids: NDArray[np.uint64], unknown: NDArray[np.int32] | int) -> NDArray[np.int32]:
        """The embedding row of each id. An out-of-vocabulary id gets the default row that `unknown` gives it."""
        if not len(self.ids):
            return np.full(ids.shape, unknown, np.int32)
        few = ids.size < _MIN_IDS_TO_INTERPOLATE
        positions = self.ids.searchsorted(ids) if few else self._interpolation_search(ids)
        known = self.ids.take(positions, mode="clip") == ids
        return np.where(known, positions + self.first_row, unknown).astype(np.int32)

    def _interpolation_search(self, ids: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Give the result of `searchsorted`, with fewer waits for memory.

        Hashes are spread evenly, so a few guesses come close. Each guess is made for all ids at once, so their reads
        from memory overlap.
        """
        known = self.ids
        density = len(known) / 2**64
        at = (ids * density).astype(np.intp)
        for _ in range(4):
            at += ((ids - known.take(at, mode="clip")).view(np.int64) * density).astype(np.intp)
        # A binary search among the 16 nearest places finishes nearly all of them, and `searchsorted` does the rest.
        at -= 7
        for step in (8, 4, 2, 1):
            at += (known.take(at + (step - 1), mode="clip") < ids) * step
        wrong = (known.take(at, mode="clip") < ids) | (known.take(at - 1, mode="clip") >= ids)
        at[wrong] = known.searchsorted(ids[wrong])
        return at
