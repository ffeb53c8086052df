"""Which FeatureIDs have an embedding of their own."""

import numpy as np
from numpy.typing import NDArray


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
        positions = self.ids.searchsorted(ids)
        known = self.ids.take(positions, mode="clip") == ids
        return np.where(known, positions + self.first_row, unknown).astype(np.int32)
