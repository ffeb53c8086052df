"""An LRU cache of array rows under 64-bit keys, within a memory bound.

It looks up all of a request's keys in a few array operations. A dict would spend its time waiting for memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.memory import lazy_zeros

Keys = NDArray[np.int64]
Slots = NDArray[np.intp]
_WAYS = 8  # slots in a set, so that a set's keys fill one line of the processor's cache
_BOOKKEEPING_BYTES = 16  # of a slot: its tag and the time of its last use


class LruCache:
    """A set-associative cache: a key belongs to one set, and can sit in any slot of it.

    In a full set, a new key replaces the least recently used one. A slot is a row of each of `arrays`. Its tag is its
    key with the lowest bit set, so that a tag of 0 marks a free slot.
    """

    def __init__(self, like: Sequence[NDArray[Any]], megabytes: float, overhead: int = 0) -> None:
        """`like` holds one row of each array. `overhead` is the bytes of the Python objects that a row refers to."""
        slot_bytes = sum(row.nbytes for row in like) + _BOOKKEEPING_BYTES + overhead
        self._sets = max(1, int(megabytes * 1e6 / slot_bytes / _WAYS))
        self.capacity = self._sets * _WAYS
        self.arrays = [lazy_zeros((self.capacity, *row.shape[1:]), row.dtype) for row in like]
        self._tags = lazy_zeros((self._sets, _WAYS), np.dtype(np.int64))
        self._last_used = lazy_zeros((self.capacity,), np.dtype(np.int64))
        self._tick = 1
        # For each read from the store that is under way: the keys invalidated since it began, where None means all.
        self._reads_under_way: list[list[Keys | None]] = []

    def __len__(self) -> int:
        return int(np.count_nonzero(self._tags))

    def find(self, keys: Keys) -> tuple[Slots, Slots]:
        """Return the indices of the keys that are cached, and their slots, which hold until the cache next changes."""
        tags = keys | 1
        sets = (tags >> 1) % self._sets
        (matches,) = (self._tags.take(sets, 0).ravel() == tags.repeat(_WAYS)).nonzero()
        hits = matches // _WAYS
        slots = (sets.take(hits) - hits) * _WAYS + matches  # a match is its key's index * _WAYS + its way
        self._tick += 1
        self._last_used.put(slots, self._tick)
        return hits, slots

    def most_recent(self) -> Slots:
        """The slots that are in use, most recently used first."""
        slots = np.flatnonzero(self._tags)
        return slots[np.argsort(-self._last_used[slots])]

    def drop(self, keys: Keys | None) -> None:
        """Invalidate these keys, or all keys if `keys` is None."""
        for invalidated in self._reads_under_way:
            invalidated.append(keys)
        self._free(keys)

    def put(self, keys: Keys, rows: Sequence[NDArray[Any]]) -> None:
        """Cache new values for distinct keys. `rows` has a row for each key in each array."""
        self.drop(keys)
        self._insert(keys, rows)

    @contextmanager
    def fetching(self, keys: Keys) -> Iterator[list[NDArray[Any]]]:
        """Wrap a read of these keys from the store. The arrays that are added to the yielded list are then cached.

        A key that is invalidated meanwhile is not cached, since the read may have got its value from before the change.
        """
        rows: list[NDArray[Any]] = []
        invalidated: list[Keys | None] = []
        self._reads_under_way.append(invalidated)
        try:
            yield rows
        finally:
            self._reads_under_way = [other for other in self._reads_under_way if other is not invalidated]
        changed = [part for part in invalidated if part is not None]
        if rows and len(changed) == len(invalidated):
            fresh = ~np.isin(keys, np.concatenate(changed)) if changed else slice(None)
            # This is not `put`, because a read changes no value and so must not invalidate other reads.
            self._free(keys[fresh])
            self._insert(keys[fresh], [array[fresh] for array in rows])

    def _free(self, keys: Keys | None) -> None:
        slots = np.flatnonzero(self._tags) if keys is None else self.find(keys)[1]
        self._tags.ravel()[slots] = self._last_used[slots] = 0

    def _insert(self, keys: Keys, rows: Sequence[NDArray[Any]]) -> None:
        """Add distinct keys that are not cached. The k-th new key of a set takes its k-th least recently used slot."""
        tags = keys | 1
        sets = (tags >> 1) % self._sets
        order = np.argsort(sets)
        rank_in_set = np.arange(len(keys)) - sets[order].searchsorted(sets[order])
        fits = rank_in_set < _WAYS
        order, rank_in_set = order[fits], rank_in_set[fits]
        ways_by_age = self._last_used.reshape(-1, _WAYS)[sets[order]].argsort(axis=1, kind="stable")
        slots = sets[order] * _WAYS + ways_by_age[np.arange(len(order)), rank_in_set]
        self._tags.ravel()[slots] = tags[order]
        self._last_used[slots] = self._tick
        for array, new in zip(self.arrays, rows, strict=True):
            array[slots] = new[order]
