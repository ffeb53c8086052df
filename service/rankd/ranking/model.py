"""A model being served: its bundle, its item cache, and the steps from raw values to scores."""

import asyncio
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.errors import InvalidRequest
from rankd.features.counters import States, as_of
from rankd.features.encoder import Encoded, Inputs
from rankd.features.parsing import UnreadableValue, parse
from rankd.ranking.candidates import Candidates
from rankd.ranking.items import ItemSource
from rankd.ranking.messages import Features, Scored
from rankd.slicing import give_way, slices
from rankd.store.feature_store import FeatureStore

Chosen = slice | list[int]
CHUNK = 512  # candidates in one run of the graph, which bounds memory. More are scored on another thread.
_PARSED_AT_ONCE = 16_000  # characters of inline values, which take a few milliseconds
_PAIRS = 64_000  # of a candidate and a history's entry in one run; with more, attention waits for memory


class ServedList(NamedTuple):
    """The candidates that a ranking returns, best first."""

    indices: Sequence[int]
    keys: list[str]
    items: list[Scored]
    scores: bytes | None  # as the journal holds them


def _picked(values: list[Any], indices: list[int]) -> list[Any]:
    return list(itemgetter(*indices)(values)) if len(indices) > 1 else [values[k] for k in indices]


def _parsing_costs(values: list[Any]) -> list[int]:
    """In characters of text. An entry of a list costs about as much as a word."""
    return [8 + (len(v) if type(v) is str else 8 * len(v) if type(v) is list else 0) for v in values]


class ServedModel:
    def __init__(self, name: str, bundle: Bundle, store: FeatureStore, cache_megabytes: float) -> None:
        self.name, self.bundle, self.schema = name, bundle, bundle.schema
        self._encoder = bundle.encoder
        self.items = ItemSource(self.schema, self._encoder.item, store, cache_megabytes)
        self._names = {side: {field.name for field in self.schema.side(side)} for side in ("user", "context")}
        self._item_names = {field.name for field in self.schema.per_candidate}
        self._profile_names = [field.name for field in self.schema.side("user")]
        self._context_names = [f.name for f in self.schema.side("context") if f.name != self.schema.user_id]
        self._candidate_names = [f.name for f in self.schema.side("candidate") if f.name != self.schema.item_id]
        self.events = tuple(self.schema.sequences.values())
        named = len(self.schema.heads) > 1 or bundle.manifest.formula
        self.head_names = [head.name for head in self.schema.heads] if named else []
        self.reads_profile = any(name != self.schema.user_id for name in self._profile_names)

    def user_values(self, key: str | None, profile: Features, inline: dict[str, Features]) -> Features:
        """`inline` holds the request's own values by their side. Each side sets only its own fields."""
        values = {name: profile.get(name) for name in self._profile_names}
        for side, features in inline.items():
            for name in self._names[side].intersection(features):
                values[name] = features[name]
        if key is not None:
            values[self.schema.user_id] = key
        return values

    def user(self, values: Features, inline: dict[str, Features]) -> Encoded:
        """[1, 1, …]."""
        try:
            return self._encoder.user.read([values], strict=True).at(None)
        except ValueError:
            self._check(inline)  # or else it was stored before any model knew the field's type
            return self._encoder.user.read([values], strict=False).at(None)

    def _check(self, inline: dict[str, Features]) -> None:
        for field in self._encoder.user.fields:
            try:
                parse(field, [inline[field.side].get(field.name)])
            except UnreadableValue as error:
                raise InvalidRequest(f"{field.side}.{field.name}", str(error)) from None

    async def override(self, items: Encoded, candidates: Candidates) -> None:
        """Apply the candidates' inline features. Other requests get a turn between long stretches of them."""
        for k, field in enumerate(self._encoder.item.fields):
            indices, values = candidates.given(field.name)
            if not indices:
                continue
            quick = field.type == "category" and len(values) <= CHUNK
            for span in [slice(0, None)] if quick else slices(_parsing_costs(values), _PARSED_AT_ONCE):
                if span.start or len(values) > CHUNK:
                    await give_way()
                try:
                    parsed = parse(field, values[span])
                except UnreadableValue as error:
                    position = candidates.positions[indices[span.start + error.index]]
                    raise InvalidRequest(f"candidates[{position}].features.{field.name}", str(error)) from None
                self._encoder.item.overwrite(items, np.array(indices[span]), k, parsed)

    def inputs(
        self,
        user: Encoded,
        items: Encoded,
        histories: list[Encoded],
        times: list[int] | None,
        counters: States | None,
        now: int,
    ) -> Callable[[Chosen], Inputs]:
        """The graph's inputs for some of the items [n, …].

        Each sequence's entries [t, …] are newest first, and `times` are the first one's.
        """
        shared: Inputs = {}
        for group, history in zip(self.schema.sequences, histories, strict=True):
            length = len(history.rows)
            entries = self._encoder.as_history(history) if length else self._encoder.history.empty(1)
            mask, moments = np.full((1, length or 1), length > 0), np.array([times]) if times else None
            shared |= self._encoder.history_inputs(group, entries.at(None), mask, moments)

        def of(chosen: Chosen) -> Inputs:
            inputs = self._encoder.inputs(user, items.at((None, chosen)), now) | shared
            return (
                inputs
                if counters is None
                else inputs | self._encoder.counter_inputs(as_of(counters[None, chosen], now))
            )

        return of

    async def heads(self, inputs: Callable[[Chosen], Inputs], count: int, history: int) -> NDArray[np.float32]:
        """[count, H]. `history` is the number of its entries."""
        parts, run = [], self.bundle.graph.heads
        size = min(CHUNK, _PAIRS // history) if history and "attention" in self.bundle.manifest.explains else CHUNK
        for start in range(0, count, size):
            # Kernels for a single row round differently, so a lone candidate is scored twice over.
            chunk = inputs(slice(start, start + size) if count - start > 1 else [start, start])
            parts.append((await asyncio.to_thread(run, chunk) if count > CHUNK else run(chunk))[0, : count - start])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def ranked(self, candidates: Candidates, heads: NDArray[np.float32], top_k: int | None) -> ServedList:
        """Ties keep the request's order."""
        scores = self.bundle.formula(heads)
        order = (-scores).argsort(kind="stable")[:top_k]
        indices, scores = order.tolist(), scores.take(order)
        ids = _picked(candidates.ids, indices)
        keys = ids if candidates.keys is candidates.ids else _picked(candidates.keys, indices)
        ranked = list(map(Scored, ids, scores.tolist(), strict=True))
        if self.head_names:
            for item, own in zip(ranked, heads[order].tolist(), strict=True):
                item.scores = dict(zip(self.head_names, own, strict=True))
        return ServedList(indices, keys, ranked, scores.astype("<f4", copy=False).tobytes())

    def unmatched(self, inline: dict[str, Features], candidates: Candidates) -> tuple[list[str], list[str]]:
        """The features that the model does not know, and the context and candidate fields that the request lacks."""
        ignored = candidates.inline_names() - self._item_names if candidates.inline else set()
        for side, features in inline.items():
            ignored.update(features.keys() - self._names[side])
        missing = [name for name in self._context_names if name not in inline["context"]]
        missing += [name for name in self._candidate_names if len(candidates.given(name)[0]) < len(candidates.keys)]
        return sorted(ignored), missing
