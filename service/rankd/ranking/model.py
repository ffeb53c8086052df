"""A model being served: its bundle, its item cache, and the steps from raw values to scores."""

import asyncio
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.errors import InvalidRequest
from rankd.features.counters import States, as_of
from rankd.features.encoder import Encoded, Inputs
from rankd.features.parsing import BadValue, parse
from rankd.ranking.candidates import Candidates
from rankd.ranking.items import ItemSource
from rankd.ranking.messages import Features, Id, Scored
from rankd.store.contract import Store

Chosen = slice | list[int]
CHUNK = 512  # candidates in one run of the graph, which bounds memory. More are scored on another thread.
_PAIRS = 64_000  # of a candidate and a history's entry in one run; with more, attention waits for memory


class ServedModel:
    def __init__(self, name: str, bundle: Bundle, store: Store, cache_megabytes: float) -> None:
        self.name, self.bundle, self.schema = name, bundle, bundle.schema
        self._encoder = bundle.encoder
        self.items = ItemSource(self.schema, self._encoder.item, store, cache_megabytes)
        self._user_names = {field.name for field in self.schema.per_request}
        self._item_names = {field.name for field in self.schema.per_candidate}
        self._profile_names = [field.name for field in self.schema.side("user")]
        self._context_names = [f.name for f in self.schema.side("context") if f.name != self.schema.user_id]
        self._candidate_names = [f.name for f in self.schema.side("candidate") if f.name != self.schema.item_id]
        self.events = tuple(self.schema.sequences.values())
        named = len(self.schema.heads) > 1 or bundle.manifest.formula
        self.head_names = [head.name for head in self.schema.heads] if named else []
        self.reads_profile = any(name != self.schema.user_id for name in self._profile_names)

    def user_values(self, key: str | None, profile: Features, inline: dict[str, Features]) -> Features:
        """`inline` holds the request's own values by the JSON field that they came in."""
        values = {name: profile.get(name) for name in self._profile_names}
        for features in inline.values():
            values |= features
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
        for where, features in inline.items():
            for field in self._encoder.user.fields:
                try:
                    parse(field, [features.get(field.name)])
                except BadValue as error:
                    raise InvalidRequest(f"{where}.{field.name}", str(error)) from None

    def override(self, items: Encoded, candidates: Candidates) -> None:
        """Apply the candidates' inline features."""
        for k, field in enumerate(self._encoder.item.fields):
            indices, values = candidates.given(field.name)
            if indices:
                try:
                    parsed = parse(field, values)
                except BadValue as error:
                    where = f"candidates[{candidates.positions[indices[error.index]]}].features.{field.name}"
                    raise InvalidRequest(where, str(error)) from None
                self._encoder.item.overwrite(items, np.array(indices), k, parsed)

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

    def ranked(self, ids: list[Id], heads: NDArray[np.float32], top_k: int | None) -> tuple[list[int], list[Scored]]:
        """The indices of the best, and their entries. Ties keep the request's order."""
        scores = self.bundle.formula(heads)
        order = (-scores).argsort(kind="stable")[:top_k]
        ranked = list(
            map(Scored, map(ids.__getitem__, indices := order.tolist()), scores.take(order).tolist(), strict=True)
        )
        if self.head_names:
            for item, own in zip(ranked, heads[order].tolist(), strict=True):
                item.scores = dict(zip(self.head_names, own, strict=True))
        return indices, ranked

    def unmatched(self, inline: dict[str, Features], candidates: Candidates) -> tuple[list[str], list[str]]:
        """The features that the model does not know, and the context and candidate fields that the request lacks."""
        user_side = inline["user"] | inline["context"]
        ignored = (user_side.keys() - self._user_names) | (candidates.inline_names() - self._item_names)
        missing = [name for name in self._context_names if name not in user_side]
        missing += [name for name in self._candidate_names if len(candidates.given(name)[0]) < len(candidates.keys)]
        return sorted(ignored), missing
