"""Items encoded for one model, read through an LRU cache in front of the feature store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.errors import StoreUnavailable
from rankd.features.counters import Ids, item_counters
from rankd.features.encoder import Encoded, Encoder
from rankd.features.ids import record_keys
from rankd.features.schema import Schema
from rankd.ranking.cache import Keys, LruCache
from rankd.slicing import yield_to_event_loop
from rankd.store.feature_store import FeatureStore
from rankd.store.online_counters import field_counters

_BYTES_PER_KEY = 64  # of a cached item's key, which is a Python string outside the cache's arrays
_ITEMS_FETCHED_AT_ONCE = 600
_ITEMS_ENCODED_AT_ONCE = 128

_Columns = list[NDArray[Any]]  # some items' three arrays of `Encoded`, and then their counter ids


class NonCanonicalKey(Exception):
    """A key is no valid id, or is not in its canonical spelling, as "42.0" is not."""


class EncodedItems(NamedTuple):
    """The result of a lookup, in the order of its keys."""

    encoded: Encoded
    counter_ids: Ids  # [n, counters]
    failed: bool = False  # the store was needed and did not answer
    misses: int = 0  # items that were not in the cache


def cache_keys(keys: Sequence[str]) -> Keys:
    """The 64-bit keys under which these items are cached. They hold only within this process."""
    return np.fromiter(map(hash, keys), np.int64, len(keys))


class ItemFetcher:
    """Fetches and encodes items for one model version. The cache is that version's, since the vocabulary is."""

    def __init__(self, schema: Schema, encoder: Encoder, store: FeatureStore, megabytes: float) -> None:
        self._schema = schema
        self._encoder = encoder
        self._store = store
        # The cache holds each item's columns, and last its key, so that a new version can warm its own cache.
        one_item: _Columns = [*encoder.empty(1), np.zeros((1, schema.counters), np.uint64), np.zeros(1, object)]
        self.cache = LruCache(one_item, megabytes, _BYTES_PER_KEY)
        self._reads_store = any(field.name != schema.item_id for field in schema.side("item"))
        self._inline_only = [field.name for field in schema.side("candidate")]

    def most_recent(self) -> list[str]:
        """The keys of the cached items, most recently used first.

        Another thread may call this. It then misses the items that are being cached at that moment.
        """
        return list(filter(None, self.cache.arrays[-1][self.cache.most_recent()]))

    async def get(self, keys: Sequence[str]) -> EncodedItems:
        """Look these items up. One that is not stored is encoded from its id alone, with its other fields missing.

        A long list is taken in parts, and other requests get a turn between those. A key that is not cached is checked
        first, and may raise NonCanonicalKey. A cached one has passed that check before.
        """
        if len(keys) <= _ITEMS_FETCHED_AT_ONCE:
            return await self._get_part(keys)
        parts = []
        for start in range(0, len(keys), _ITEMS_FETCHED_AT_ONCE):
            parts.append(await self._get_part(keys[start : start + _ITEMS_FETCHED_AT_ONCE]))
            await yield_to_event_loop()
        columns = _concatenate([(*part.encoded, part.counter_ids) for part in parts])
        return _as_items(columns, any(part.failed for part in parts), sum(part.misses for part in parts))

    async def _get_part(self, keys: Sequence[str]) -> EncodedItems:
        hits, slots = self.cache.find(cache_keys(keys))
        cached = [array.take(slots, 0) for array in self.cache.arrays[:-1]]
        if len(hits) == len(keys):
            return _as_items(cached)
        # `order` says where each key's item is among the cached items followed by the fetched ones.
        order = np.full(len(keys), -1)
        order[hits] = np.arange(len(hits))
        misses = np.flatnonzero(order < 0)
        wanted: dict[str, int] = {}  # a key that is both a candidate and in a history is fetched once
        order[misses] = [wanted.setdefault(keys[k], len(hits) + len(wanted)) for k in misses.tolist()]
        fetched, failed = await self._fetch_and_cache(list(wanted))
        columns = [array.take(order, 0) for array in _concatenate([cached, fetched])]
        return _as_items(columns, failed, len(misses))

    async def _fetch_and_cache(self, keys: list[str]) -> tuple[_Columns, bool]:
        """Read and encode distinct items, and say whether the store failed. If it did, nothing is cached."""
        if record_keys(keys) != keys:
            raise NonCanonicalKey
        records: list[dict[str, Any]] = [{} for _ in keys]
        failed = False
        with self.cache.fetching(cache_keys(keys)) as to_cache:
            if self._reads_store:
                try:
                    records = await self._store.items(keys, quick=True)
                except StoreUnavailable:
                    failed = True
            columns = await self._encode_in_slices(keys, records)
            if not failed:
                to_cache += [*columns, np.array(keys, object)]
        return columns, failed

    async def _encode_in_slices(self, keys: list[str], records: list[dict[str, Any]]) -> _Columns:
        parts = []
        for start in range(0, len(keys), _ITEMS_ENCODED_AT_ONCE):
            if start:
                await yield_to_event_loop()
            span = slice(start, start + _ITEMS_ENCODED_AT_ONCE)
            parts.append(self._encode(keys[span], records[span]))
        return parts[0] if len(parts) == 1 else _concatenate(parts)

    def _encode(self, keys: list[str], records: list[dict[str, Any]]) -> _Columns:
        schema = self._schema
        counter_ids = np.zeros((len(keys), schema.counters), np.uint64)
        if schema.counters:
            by_field = [field_counters(name, keys, records) for name in schema.counter_fields]
            counter_ids.T[:] = [item_counters(keys), *by_field]
        for key, record in zip(keys, records, strict=True):
            for name in self._inline_only:  # a stored feature of the same name must not stand in for the request's
                record.pop(name, None)
            record[schema.item_id] = key
        return [*self._encoder.read(records, strict=False), counter_ids]


def _concatenate(parts: Sequence[Sequence[NDArray[Any]]]) -> _Columns:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _as_items(columns: _Columns, failed: bool = False, misses: int = 0) -> EncodedItems:
    rows, times, dense, counter_ids = columns
    return EncodedItems(Encoded(rows, times, dense), counter_ids, failed, misses)
