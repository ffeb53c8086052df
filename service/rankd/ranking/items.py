"""Items as one model reads them, from the cache or else the store."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.errors import StoreUnavailable
from rankd.features.counters import Ids, item_counters
from rankd.features.encoder import Encoded, Encoder
from rankd.features.ids import record_keys
from rankd.features.schema import Schema
from rankd.ranking.cache import Keys, LruCache, Slots
from rankd.store.counting import field_counters
from rankd.store.feature_store import FeatureStore

_BYTES_PER_ID = 64
_AT_ONCE, _ENCODED_AT_ONCE = 600, 128


class OtherSpelling(Exception):
    pass


class EncodedItems(NamedTuple):
    encoded: Encoded
    counters: Ids  # [n, counters]
    failed: bool = False  # the store was needed and did not answer
    misses: int = 0  # of the cache


def cache_keys(keys: Sequence[str]) -> Keys:
    return np.fromiter(map(hash, keys), np.int64, len(keys))


class ItemSource:
    def __init__(self, schema: Schema, encoder: Encoder, store: FeatureStore, megabytes: float) -> None:
        self._schema, self._encoder, self._store = schema, encoder, store
        like: list[NDArray[Any]] = [*encoder.empty(1), np.zeros((1, schema.counters), np.uint64), np.zeros(1, object)]
        self.cache = LruCache(like, megabytes, _BYTES_PER_ID)
        self._stored = [field.name for field in schema.side("item") if field.name != schema.item_id]
        self._never_stored = [field.name for field in schema.side("candidate")]

    def most_recent(self) -> list[str]:
        """Another thread may ask, and then misses what is being cached just now."""
        return list(filter(None, self.cache.arrays[-1][self.cache.most_recent()]))

    async def get(self, keys: Sequence[str]) -> EncodedItems:
        """Many are taken in parts, and other requests get a turn in between.

        Raises OtherSpelling for a key that is not a valid id in its canonical spelling. A cached one is known to be.
        """
        if len(keys) <= _AT_ONCE:
            return await self._get(keys)
        parts = []
        for start in range(0, len(keys), _AT_ONCE):
            parts.append(await self._get(keys[start : start + _AT_ONCE]))
            await asyncio.sleep(0)
        arrays = _joined([(*part.encoded, part.counters) for part in parts])
        return _items(arrays, any(part.failed for part in parts), sum(part.misses for part in parts))

    async def _get(self, keys: Sequence[str]) -> EncodedItems:
        held, slots = self.cache.find(cache_keys(keys))
        cached = self._take(slots)
        if len(held) == len(keys):
            return _items(cached)
        order = np.full(len(keys), -1)
        order[held] = np.arange(len(held))
        misses, places = np.flatnonzero(order < 0), dict[str, int]()
        order[misses] = [places.setdefault(keys[k], len(held) + len(places)) for k in misses.tolist()]
        wanted, failed = list(places), False
        if record_keys(wanted) != wanted:
            raise OtherSpelling
        records: list[dict[str, Any]] = [{} for _ in wanted]
        with self.cache.fetching(cache_keys(wanted)) as keep:
            try:
                records = await self._store.items(wanted, quick=True) if self._stored else records
            except StoreUnavailable:
                failed = True
            fetched = await self._encode_in_turns(wanted, records)
            keep += [] if failed else [*fetched, np.array(wanted, object)]
        arrays = [array.take(order, 0) for array in _joined([cached, fetched])]
        return _items(arrays, failed, len(misses))

    def _take(self, slots: Slots) -> list[NDArray[Any]]:
        return [array.take(slots, 0) for array in self.cache.arrays[:-1]]

    async def _encode_in_turns(self, keys: list[str], records: list[dict[str, Any]]) -> list[NDArray[Any]]:
        parts, size = [], _ENCODED_AT_ONCE
        for start in range(0, len(keys), size):
            if start:
                await asyncio.sleep(0)
            parts.append(self._encode(keys[start : start + size], records[start : start + size]))
        return parts[0] if len(parts) == 1 else _joined(parts)

    def _encode(self, keys: list[str], records: list[dict[str, Any]]) -> list[NDArray[Any]]:
        schema, ids = self._schema, np.zeros((len(keys), self._schema.counters), np.uint64)
        if schema.counters:
            ids.T[:] = [item_counters(keys), *(field_counters(name, keys, records) for name in schema.counter_fields)]
        for key, record in zip(keys, records, strict=True):
            for name in self._never_stored:
                record.pop(name, None)
            record[schema.item_id] = key
        return [*self._encoder.read(records, strict=False), ids]


def _joined(parts: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _items(arrays: list[NDArray[Any]], failed: bool = False, misses: int = 0) -> EncodedItems:
    return EncodedItems(Encoded(*arrays[:3]), arrays[3], failed, misses)
