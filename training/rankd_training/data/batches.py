"""Samples as the network's inputs, through the encoder that serving uses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Encoded, Encoder, Inputs, RequestEncoder
from rankd.features.schema import Field, Schema
from rankd.features.vocabulary import Vocabulary
from rankd_training.data.columns import Index
from rankd_training.data.samples import Samples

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
        if len(new := codes[~self._done[codes]]):
            new = np.unique(new)
            self._encoded.put(new, self._encoder.encode([self._parsed[new]], len(new)))
            self._done[new] = True

    def take(self, codes: Index) -> Encoded:
        self.prepare(codes)
        return self._encoded.take(codes)


class Batches:
    def __init__(self, samples: Samples, schema: Schema, vocabulary: Vocabulary) -> None:
        self.samples, self.schema = samples, schema
        self._encoder = RequestEncoder(schema, vocabulary)
        self._distinct = {f: _Distinct(Encoder([f], schema, vocabulary), samples.of(f).parsed) for f in schema.fields}

    def of(self, groups: Index, size: int, random: np.random.Generator | None = None) -> Iterator[Batch]:
        """Batches of about `size` rows; shuffled if `random` is given.

        Requests are cut into pieces of one width, so that every batch is a fair sample and little of it is padding.
        """
        if not len(groups):
            return
        for field, distinct in self._distinct.items():  # at once is quicker than batch by batch
            distinct.prepare(self.samples.codes(field, groups))
        sizes = self.samples.sizes[groups]
        width = _piece_width(sizes, size)
        counts = -(-sizes // width)
        group = np.repeat(groups, counts)
        first = (
            self.samples.starts[group] + (np.arange(len(group)) - np.repeat(counts.cumsum() - counts, counts)) * width
        )
        order = np.arange(len(group)) if random is None else random.permutation(len(group))
        for pieces in np.array_split(order, min(len(order), -(-sizes.sum() // size))):
            rows, end = first[pieces, None] + np.arange(width), self.samples.starts[group[pieces] + 1, None]
            mask = rows < end
            rows = np.minimum(rows, end - 1)
            yield Batch(self.inputs(group[pieces], rows), rows, mask)

    def inputs(self, groups: Index, rows: Index) -> Inputs:
        """For the users of `groups` [B] and the items of `rows` [B, N]."""
        samples, schema, times = self.samples, self.schema, self.samples.times[groups]
        user = self._gather(schema.per_request, lambda field: samples.of(field).codes[groups[:, None]])
        items = self._gather(schema.per_candidate, lambda field: samples.of(field).codes[rows])
        inputs = self._encoder.inputs(user, items, samples.moments[groups, None, None])
        if schema.counters:
            inputs |= self._encoder.counter_inputs(samples.counters[:, rows])
        if schema.history_length:
            clicked, moments, mask = samples.histories.recent(groups, schema.history_length)
            history = self._gather(
                schema.per_history_entry, lambda field: samples.of(field).at(clicked, times[:, None])
            )
            inputs |= self._encoder.history_inputs(history, mask, moments)
        return inputs

    def score(
        self, groups: Index, scorer: Callable[[Inputs], NDArray[np.float32]], size: int = 1024
    ) -> NDArray[np.float32]:
        """The result for each of `samples.rows_of(groups)`."""
        return np.concatenate(
            [np.zeros(0, np.float32), *(scorer(batch.inputs)[batch.mask] for batch in self.of(groups, size))]
        )

    def unknown_rate(self, field: Field, groups: Index) -> float:
        """The share of the field's values in the groups' rows that the vocabulary lacks."""
        codes, uses = np.unique(self.samples.codes(field, groups), return_counts=True)
        rows = self._distinct[field].take(codes).rows
        unknown = uses @ (rows == self.schema.unknown_row(field)).sum(axis=1)
        return float(unknown / max(1, unknown + uses @ (rows >= self.schema.reserved_rows).sum(axis=1)))

    def _gather(self, fields: Sequence[Field], codes: Callable[[Field], Index]) -> Encoded:
        parts = [self._distinct[field].take(codes(field)) for field in fields] or [self._encoder.user.empty(0)]
        return Encoded._make(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))


def _piece_width(sizes: Index, batch_size: int) -> int:
    values, counts = np.unique(sizes, return_counts=True)
    widths = np.arange(1, max(1, min(_WIDEST, values[-1], batch_size // 8)) + 1)[:, None]
    padded = (-(-values // widths) * widths) @ counts
    # Padding costs what a candidate does; a piece's user side costs about as much again.
    return int(np.argmin(padded + padded / widths[:, 0]) + 1)
