"""Encoded items, kept within a memory bound and dropped when the store's feed names them."""

from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Encoded, Encoder

_BYTES_PER_KEY = 170  # a short id's string, its number and its place in a dict


class ItemCache:
    """Slot 0 stands for a miss. When the cache is full, the eighth of it that was used longest ago goes."""

    def __init__(self, encoder: Encoder, megabytes: float) -> None:
        per_item = sum(array.nbytes for array in encoder.empty(1)) + _BYTES_PER_KEY
        self.capacity = max(8, int(megabytes * 1e6 / per_item))
        self._encoded = encoder.empty(self.capacity + 1)  # untouched pages of zeros take no memory
        self._used = np.zeros(self.capacity + 1, np.int64)
        self._slots: dict[str, int] = {}
        self._keys: list[str | None] = [None]
        self._free: list[int] = []
        self._tick = 0
        self._fetches: list[Fetch] = []

    def __len__(self) -> int:
        return len(self._slots)

    def holds(self, keys: Iterable[str]) -> bool:
        return all(map(self._slots.get, keys))

    def slots(self, keys: Sequence[str]) -> NDArray[np.intp]:
        """Valid only until the cache next changes."""
        return np.fromiter(map(self._slots.get, keys, repeat(0)), np.intp, len(keys))

    def take(self, slots: NDArray[np.intp]) -> Encoded:
        self._tick += 1
        self._used[slots] = self._tick
        return self._encoded.take(slots)

    def most_recent(self) -> list[str]:
        order = np.argsort(-self._used[: len(self._keys)])
        return [key for slot in order.tolist() if (key := self._keys[slot]) is not None]

    def drop(self, keys: Sequence[str] | None) -> None:
        """Forget these items, or all."""
        for fetch in self._fetches:
            fetch.outdated.update(fetch.keys if keys is None else keys)
        if keys is None:
            self._slots, self._keys, self._free = {}, [None], []
        else:
            self._release(slot for key in keys if (slot := self._slots.get(key)))

    def fetching(self, keys: list[str]) -> "Fetch":
        return Fetch(self, keys)

    def _put(self, keys: list[str], encoded: Encoded, outdated: set[str]) -> None:
        new = [k for k, key in enumerate(keys) if key not in outdated and key not in self._slots][: self.capacity]
        if (lacking := len(self._slots) + len(new) - self.capacity) > 0:
            held = np.fromiter(self._slots.values(), np.intp)
            count = min(len(held), max(lacking, self.capacity // 8))
            self._release(held[np.argpartition(self._used[held], count - 1)[:count]].tolist())
        slots = []
        for k in new:
            if not self._free:
                self._free.append(len(self._keys))
                self._keys.append(None)
            slots.append(slot := self._free.pop())
            self._slots[keys[k]], self._keys[slot] = slot, keys[k]
        self._encoded.put(slots, encoded.take(new))
        self._used[slots] = self._tick

    def _release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            del self._slots[self._keys[slot]]  # type: ignore[arg-type]
            self._keys[slot] = None
            self._free.append(slot)


class Fetch:
    """A read from the store in progress. An item that changes meanwhile is not cached: the read may predate it."""

    def __init__(self, cache: ItemCache, keys: list[str]) -> None:
        self._cache, self.keys = cache, keys
        self.outdated: set[str] = set()

    def __enter__(self) -> "Fetch":
        self._cache._fetches.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._cache._fetches.remove(self)

    def keep(self, encoded: Encoded) -> None:
        self._cache._put(self.keys, encoded, self.outdated)
