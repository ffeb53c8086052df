"""A model being served: its bundle, its item cache, and the steps from raw values to scores."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.errors import InvalidRequest, StoreUnavailable
from rankd.features.encoder import Encoded, Encoder
from rankd.features.parsing import BadValue, parse
from rankd.ranking.item_cache import ItemCache
from rankd.ranking.messages import Features
from rankd.store.contract import Store

_CHUNK = 512  # candidates in one run of the graph: it bounds memory, and other requests get a turn in between


class ServedModel:
    def __init__(self, name: str, bundle: Bundle, store: Store, cache_megabytes: float) -> None:
        self.name, self.bundle, self.schema, self._store = name, bundle, bundle.schema, store
        self._encoder = bundle.encoder
        self.cache = ItemCache(self._encoder.item, cache_megabytes)
        self.user_names = {field.name for field in self.schema.per_request}
        self.item_names = {field.name for field in self.schema.per_candidate}
        self._profile_names = [field.name for field in self.schema.side("user")]
        self.context_names = [f.name for f in self.schema.side("context") if f.name != self.schema.user_id]
        self.candidate_names = [f.name for f in self.schema.side("candidate") if f.name != self.schema.item_id]
        self.reads_profile = any(name != self.schema.user_id for name in self._profile_names)
        self._reads_items = any(field.name != self.schema.item_id for field in self.schema.side("item"))

    def user(self, key: str | None, profile: Features, inline: dict[str, Features]) -> Encoded:
        """[1, 1, …]. `inline` holds the request's own values by the JSON field that they came in."""
        values = {name: profile.get(name) for name in self._profile_names}
        for features in inline.values():
            values |= features
        if key is not None:
            values[self.schema.user_id] = key
        parsed = []
        for field in self._encoder.user.fields:
            try:
                parsed.append(parse(field, [values.get(field.name)]))
            except BadValue as error:
                for where, features in reversed(inline.items()):
                    if field.name in features:
                        raise InvalidRequest(f"{where}.{field.name}", str(error)) from None
                parsed.append(parse(field, [None]))  # stored before any model knew the field's type
        rows, times, dense = self._encoder.user.encode(parsed, 1)
        return Encoded(rows[None], times[None], dense[None])

    async def items(self, keys: Sequence[str]) -> tuple[Encoded, bool]:
        """The items [n, …] from the cache or else the store, and whether the store was needed and did not answer."""
        slots = self.cache.slots(keys)
        encoded = self.cache.take(slots)
        if slots.all():
            return encoded, False
        misses = np.flatnonzero(slots == 0)
        order: dict[str, int] = {}
        which = [order.setdefault(keys[k], len(order)) for k in misses.tolist()]
        wanted, failed = list(order), False
        with self.cache.fetching(wanted) as fetch:
            records: list[Features] = [{}] * len(wanted)
            try:
                records = await self._store.items(wanted) if self._reads_items else records
            except StoreUnavailable:
                failed = True
            fetched = _encode_items(self._encoder.item, self.schema.item_id, wanted, records)
            if not failed:
                fetch.keep(fetched)
        encoded.put(misses, fetched.take(which))
        return encoded, failed

    def override(self, items: Encoded, inline: list[tuple[int, int, Features]]) -> None:
        """Apply candidates' own features, given as (row of `items`, position in the request, features)."""
        for k, field in enumerate(self._encoder.item.fields):
            given = [entry for entry in inline if field.name in entry[2]]
            if given:
                try:
                    parsed = parse(field, [features[field.name] for _, _, features in given])
                except BadValue as error:
                    where = f"candidates[{given[error.index][1]}].features.{field.name}"
                    raise InvalidRequest(where, str(error)) from None
                self._encoder.item.overwrite(items, [row for row, _, _ in given], k, parsed)

    async def scores(self, user: Encoded, items: Encoded, history: Encoded, now: int) -> NDArray[np.float32]:
        """Of items [n, …], for history entries [t, …] that are newest first."""
        shared: dict[str, Any] = {}
        if self.schema.history_length:
            length = len(history.rows)
            entries = self._encoder.as_history(history) if length else self._encoder.history.empty(1)
            shared = self._encoder.history_inputs(_batch(entries, slice(None)), np.full((1, length or 1), length > 0))
        count, parts = len(items.rows), []
        for start in range(0, count, _CHUNK):
            if start:
                await asyncio.sleep(0)
            # Kernels for a single row round differently, so a lone candidate is scored twice over.
            chunk = _batch(items, slice(start, start + _CHUNK) if count - start > 1 else [start, start])
            parts.append(self.bundle.graph.scores(self._encoder.inputs(user, chunk, now) | shared)[0, : count - start])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _batch(encoded: Encoded, index: slice | list[int]) -> Encoded:
    return Encoded(encoded.rows[None, index], encoded.times[None, index], encoded.dense[None, index])


def _encode_items(encoder: Encoder, id_name: str, keys: list[str], records: list[Features]) -> Encoded:
    parsed = []
    for field in encoder.fields:
        stored = [record.get(field.name) for record in records] if field.side == "item" else [None] * len(keys)
        parsed.append(parse(field, keys if field.name == id_name else stored, strict=False))
    return encoder.encode(parsed, len(keys))
