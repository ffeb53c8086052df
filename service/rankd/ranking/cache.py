"""Rows of arrays under 64-bit keys, within a memory bound. A dict would spend its time waiting for memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.memory import sparse_zeros

Keys = NDArray[np.int64]
Slots = NDArray[np.intp]
_WAYS = 8  # a set's keys fill one line of the processor's cache


class LruCache:
    """A key can sit in any slot of one set. In a full set, it replaces the one that was used longest ago."""

    def __init__(self, like: Sequence[NDArray[Any]], megabytes: float, overhead: int = 0) -> None:
        """`like` holds one row of each array; `overhead` is the bytes of the objects that a row refers to."""
        self._sets = max(1, int(megabytes * 1e6 / (sum(row.nbytes for row in like) + 16 + overhead) / _WAYS))
        self.capacity = self._sets * _WAYS
        self.arrays = [sparse_zeros((self.capacity, *row.shape[1:]), row.dtype) for row in like]
        self._tags, self._used = (sparse_zeros(s, np.dtype(np.int64)) for s in ((self._sets, _WAYS), (self.capacity,)))
        self._tick = 1
        self._fetches: list[list[Keys | None]] = []

    def __len__(self) -> int:
        return int(np.count_nonzero(self._tags))

    def find(self, keys: Keys) -> tuple[Slots, Slots]:
        """The indices of the keys that are held, and their slots, which are valid until the cache next changes."""
        tags = keys | 1  # 0 is a free slot
        sets = (tags >> 1) % self._sets
        (matches,) = (self._tags.take(sets, 0).ravel() == tags.repeat(_WAYS)).nonzero()
        held = matches // _WAYS
        slots = (sets.take(held) - held) * _WAYS + matches
        self._tick += 1
        self._used.put(slots, self._tick)
        return held, slots

    def most_recent(self) -> Slots:
        held = np.flatnonzero(self._tags)
        return held[np.argsort(-self._used[held])]

    def drop(self, keys: Keys | None) -> None:
        """Forget these keys, or all."""
        for outdated in self._fetches:
            outdated.append(keys)
        slots = np.flatnonzero(self._tags) if keys is None else self.find(keys)[1]
        self._tags.ravel()[slots] = self._used[slots] = 0

    def put(self, keys: Keys, rows: Sequence[NDArray[Any]]) -> None:
        """For distinct keys."""
        self.drop(keys)
        sets = ((keys | 1) >> 1) % self._sets
        order = np.argsort(sets)
        turn = np.arange(len(keys)) - sets[order].searchsorted(sets[order])  # among the new keys of its set
        order, turn = order[turn < _WAYS], turn[turn < _WAYS]
        ways = self._used.reshape(-1, _WAYS)[sets[order]].argsort(axis=1, kind="stable")[np.arange(len(order)), turn]
        slots = sets[order] * _WAYS + ways
        self._tags.ravel()[slots], self._used[slots] = keys[order] | 1, self._tick
        for array, new in zip(self.arrays, rows, strict=True):
            array[slots] = new[order]

    @contextmanager
    def fetching(self, keys: Keys) -> Iterator[list[NDArray[Any]]]:
        """Around a read from the store: the arrays that are added to the list are cached.

        A key that changes meanwhile is not, since the read may predate the change.
        """
        rows: list[NDArray[Any]] = []
        outdated: list[Keys | None] = []
        self._fetches.append(outdated)
        try:
            yield rows
        finally:
            self._fetches = [other for other in self._fetches if other is not outdated]
        changed = [part for part in outdated if part is not None]
        if rows and len(changed) == len(outdated):
            fresh = ~np.isin(keys, np.concatenate(changed)) if changed else slice(None)
            others, self._fetches = self._fetches, []  # this is no change, so it outdates no other read
            self.put(keys[fresh], [array[fresh] for array in rows])
            self._fetches = others
