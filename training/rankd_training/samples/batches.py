"""Samples as the network's inputs, through the encoder that serving uses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Encoded, Encoder, Inputs, RequestEncoder
from rankd.features.schema import Field, Schema
from rankd.features.vocabulary import Vocabulary
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples

_WIDEST = 64


class Batch(NamedTuple):
    inputs: Inputs
    rows: Index  # [B, N]: which rows of the samples; padding repeats a row
    mask: NDArray[np.bool_]  # [B, N]: false for padding


class _Distinct:
    """A field's distinct values, each encoded when it is first asked for."""

    def __init__(self, encoder: Encoder, parsed: NDArray[Any]) -> None:
        self._encoder, self._parsed = encoder, parsed
        self._encoded, self._done = encoder.empty(len(parsed)), np.zeros(len(parsed), bool)

    def prepare(self, codes: Index) -> None:
        if len(new := codes[~self._done.take(codes)]):
            new = np.unique(new)
            self._encoded.put(new, self._encoder.encode([self._parsed[new]], len(new)))
            self._done[new] = True

    def take(self, codes: Index) -> Encoded:
        self.prepare(codes)
        return self._encoded.take(codes.astype(np.intp, copy=False))


class Batches:
    def __init__(self, samples: Samples, schema: Schema, vocabulary: Vocabulary) -> None:
        self.samples, self.schema, self._counters = samples, schema, samples.counters
        self._encoder = RequestEncoder(schema, vocabulary)
        self._distinct = {f: _Distinct(Encoder([f], schema, vocabulary), samples.of(f).parsed) for f in schema.fields}

    def of(
        self,
        groups: Index,
        size: int,
        random: np.random.Generator | None = None,
        keep: NDArray[np.bool_] | None = None,
    ) -> Iterator[Batch]:
        """Batches of about `size` rows; shuffled if `random` is given. `keep` chooses among the groups' rows.

        Requests are cut into pieces of one width, so that every batch is a fair sample and little of it is padding.
        """
        chosen, sizes = self.samples.rows_of(groups), self.samples.sizes[groups]
        if keep is not None:
            chosen, sizes = chosen[keep], np.bincount(np.arange(len(groups)).repeat(sizes)[keep], minlength=len(groups))
        if not len(chosen):
            return
        for field, distinct in self._distinct.items():  # at once is quicker than batch by batch
            distinct.prepare(np.flatnonzero(self.samples.uses(field, groups)))
        width = _piece_width(sizes, size)
        counts = -(-sizes // width)
        owner, ends = np.arange(len(groups)).repeat(counts), sizes.cumsum()
        first = (ends - sizes)[owner] + (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * width
        order = np.arange(len(owner)) if random is None else random.permutation(len(owner))
        for pieces in np.array_split(order, min(len(order), -(-len(chosen) // size))):
            places, end = first[pieces, None] + np.arange(width), ends[owner[pieces], None]
            rows = chosen[np.minimum(places, end - 1)]
            yield Batch(self.inputs(groups[owner[pieces]], rows), rows, places < end)

    def inputs(self, groups: Index, rows: Index) -> Inputs:
        """For the users of `groups` [B] and the items of `rows` [B, N]."""
        samples, schema, times = self.samples, self.schema, self.samples.times[groups]
        user = self._gather(schema.per_request, lambda field: samples.of(field).codes[groups[:, None]])
        items = self._gather(schema.per_candidate, lambda field: samples.of(field).codes[rows])
        inputs = self._encoder.inputs(user, items, samples.moments[groups, None, None])
        if schema.counters:
            inputs |= self._encoder.counter_inputs(self._counters.take(rows, 1))
        for group, event in schema.sequences.items():
            clicked, moments, mask = samples.sequences[event].recent(groups, schema.history_length)
            codes = {field: samples.of(field).at(clicked, times[:, None]) for field in schema.per_history_entry}
            history = self._gather(schema.per_history_entry, codes.__getitem__)
            inputs |= self._encoder.history_inputs(group, history, mask, moments)
        return inputs

    def heads(
        self, groups: Index, scorer: Callable[[Inputs], NDArray[np.float32]], size: int = 1024
    ) -> NDArray[np.float32]:
        """[rows, H] for `samples.rows_of(groups)`."""
        found = (scorer(batch.inputs)[batch.mask] for batch in self.of(groups, size))
        return np.concatenate([np.zeros((0, len(self.schema.heads)), np.float32), *found])

    def unknown_rate(self, field: Field, groups: Index) -> float:
        """The share of the field's values in the groups' rows that the vocabulary lacks."""
        uses = self.samples.uses(field, groups)
        uses = uses[codes := np.flatnonzero(uses)]
        rows = self._distinct[field].take(codes).rows
        unknown = uses @ (rows == self.schema.unknown_row(field)).sum(axis=1)
        return float(unknown / max(1, unknown + uses @ (rows >= self.schema.reserved_rows).sum(axis=1)))

    def _gather(self, fields: Sequence[Field], codes: Callable[[Field], Index]) -> Encoded:
        parts = [self._distinct[field].take(codes(field)) for field in fields] or [self._encoder.user.empty(0)]
        return Encoded._make(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))


def _piece_width(sizes: Index, batch_size: int) -> int:
    values, counts = np.unique(sizes, return_counts=True)
    widths = np.arange(1, max(1, min(_WIDEST, int(values[-1]), batch_size // 8)) + 1)[:, None]
    padded = (-(-values // widths) * widths) @ counts
    # Padding costs what a candidate does; a piece's user side costs about as much again.
    return int(np.argmin(padded + padded / widths[:, 0]) + 1)
