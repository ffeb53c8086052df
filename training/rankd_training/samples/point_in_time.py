"""The point-in-time join: looking up what was known of a user or an item before a given moment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd_training.io.columns import Index

Times = NDArray[np.int64]  # UTC milliseconds
ALWAYS = -(2**62)  # the time of a value that has been known from the beginning
_SORT_FROM = 10_000  # this many lookups are sorted first; unsorted, each step of each search would miss the CPU's cache


class Timeline:
    """An index of entries, each of which says that an owner (a user, an item or a counter) got a value at a time.

    Owners and values are numbers. Entries of one owner and time keep the order in which they were given. The timeline
    is `constant` if every entry's time is `ALWAYS`.
    """

    def __init__(self, owners: Index, times: Times, values: Index) -> None:
        # An owner and the rank of a time are packed into one sorted key, so that a lookup is one binary search.
        self._moments, ranks = np.unique(times, return_inverse=True)
        self._stride = len(self._moments) + 1
        keys = owners.astype(np.int64) * self._stride + ranks
        order: Index = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self._values = np.append(values[order], 0).astype(np.int32)  # the index -1 gives the missing value
        self._starts = np.append(0, np.bincount(owners).cumsum())  # the last one stands for every later owner
        self.constant = bool((self._moments == ALWAYS).all())
        if self.constant:
            last: Index = self._values[self._starts[1:] - 1]
            last[self._starts[1:] == self._starts[:-1]] = 0  # these owners have no entries
            self._last = np.append(last, np.int32(0))

    def span(self, owners: Index, times: Times) -> tuple[Index, Index]:
        """Return where each owner's entries start, and where those from strictly before its time end."""
        keys = owners.astype(np.int64) * self._stride + self._moments.searchsorted(times)
        if keys.size < _SORT_FROM:
            return self._starts.take(owners, mode="clip"), self._keys.searchsorted(keys)
        order = keys.argsort(axis=None)
        ends = np.empty(keys.shape, np.intp)
        ends.put(order, self._keys.searchsorted(keys.take(order)))
        return self._starts.take(owners, mode="clip"), ends

    def latest(self, owners: Index, times: Times | None) -> Index:
        """Return each owner's last value from before its time, or 0. A `constant` timeline needs no times."""
        if self.constant or times is None:
            return np.asarray(self._last.take(owners, mode="clip"))
        start, end = self.span(owners, times)
        return np.where(end > start, self._values[end - 1], 0)

    def recent(self, owners: Index, times: Times, count: int) -> tuple[Index, NDArray[Any]]:
        """Return each owner's last `count` values from before its time, newest first, and a mask of the real ones.

        Both are [B, T], where T is the longest that any of these owners needs, and at least 1.
        """
        start, end = self.span(owners, times)
        longest = int((end - start).max(initial=0))
        index: Index = end[:, None] - 1 - np.arange(min(max(longest, 1), count))
        mask: NDArray[np.bool_] = index >= start[:, None]
        index[~mask] = -1
        return self._values[index], mask
