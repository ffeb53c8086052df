"""Point-in-time lookups: what was known of a user or an item before a moment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd_training.io.columns import Index

Times = NDArray[np.int64]
ALWAYS = -(2**62)
_SORT_FROM = 10_000  # questions; in their own order, each would wait for memory at every step of its search


class Timeline:
    """Values that belong to owners from given moments on. Entries of one moment keep the order they are given in."""

    def __init__(self, owners: Index, times: Times, values: Index) -> None:
        self._moments, ranks = np.unique(times, return_inverse=True)
        self._stride = len(self._moments) + 1
        keys = owners.astype(np.int64) * self._stride + ranks
        order = np.argsort(keys, kind="stable")
        self._keys, self._values = keys[order], np.append(values[order], 0).astype(np.int32)
        self._starts = np.append(0, np.bincount(owners).cumsum())  # the last one stands for every later owner
        self.constant = bool((self._moments == ALWAYS).all())
        if self.constant:
            self._last = np.append(np.where(np.diff(self._starts), self._values[self._starts[1:] - 1], 0), np.int32(0))

    def span(self, owners: Index, times: Times) -> tuple[Index, Index]:
        """Where the owner's entries start, and where those from strictly before the time end."""
        keys = owners.astype(np.int64) * self._stride + self._moments.searchsorted(times)
        if keys.size < _SORT_FROM:
            return self._starts.take(owners, mode="clip"), self._keys.searchsorted(keys)
        order, ends = keys.argsort(axis=None), np.empty(keys.shape, np.intp)
        ends.put(order, self._keys.searchsorted(keys.take(order)))
        return self._starts.take(owners, mode="clip"), ends

    def latest(self, owners: Index, times: Times | None) -> Index:
        """The last value from before each time, or 0. If the values are `constant`, no time is needed."""
        if self.constant or times is None:
            return np.asarray(self._last.take(owners, mode="clip"))
        start, end = self.span(owners, times)
        return np.where(end > start, self._values[end - 1], 0)

    def recent(self, owners: Index, times: Times, count: int) -> tuple[Index, NDArray[Any]]:
        """The last `count` values from before each time, newest first: [n, T] with T at least 1, and their mask."""
        start, end = self.span(owners, times)
        index = end[:, None] - 1 - np.arange(np.clip((end - start).max(initial=0), 1, count))
        mask = index >= start[:, None]
        return self._values[np.where(mask, index, -1)], mask
