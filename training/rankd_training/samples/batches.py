"""Encoding samples as batches of the network's inputs. It uses serving's encoder, so there is no train/serve skew."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Encoded, Encoder, Inputs, RequestEncoder
from rankd.features.schema import Field, Schema
from rankd.features.user_counters import MAX_TAGS, Items, UserEvents, entries_read, user_counter_inputs
from rankd.features.vocabulary import Vocabulary
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples

_MAX_WIDTH = 64  # the most candidates that one piece of a request may have


class Batch(NamedTuple):
    """The inputs for B pieces of requests, each padded to N candidates."""

    inputs: Inputs
    rows: Index  # [B, N]: each candidate's row in the samples; padding repeats a row
    mask: NDArray[np.bool_]  # [B, N]: false for padding


class _EncodingCache:
    """Encodes each of a field's distinct values once, when it is first asked for."""

    def __init__(self, encoder: Encoder, parsed: NDArray[Any]) -> None:
        self._encoder = encoder
        self._parsed = parsed
        self._encoded = encoder.empty(len(parsed))
        self._is_encoded = np.zeros(len(parsed), bool)

    def prepare(self, codes: Index) -> None:
        """Encode those of the values that are not encoded yet."""
        new = codes[~self._is_encoded.take(codes)]
        if len(new):
            new = np.unique(new)
            self._encoded.put(new, self._encoder.encode([self._parsed[new]], len(new)))
            self._is_encoded[new] = True

    def take(self, codes: Index) -> Encoded:
        """Return the encoded value of each code."""
        self.prepare(codes)
        return self._encoded.take(codes.astype(np.intp, copy=False))

    def first_values(self, codes: Index) -> NDArray[np.int32]:
        """Return the embedding rows of as many of each code's values as the user's counters compare."""
        self.prepare(codes)
        return self._encoded.rows[codes, :MAX_TAGS]


class Batches:
    """The data loader: it makes batches of any groups of the samples, for one schema and vocabulary."""

    def __init__(self, samples: Samples, schema: Schema, vocabulary: Vocabulary) -> None:
        self.samples = samples
        self.schema = schema
        self._counters = samples.counters
        self._items = samples.column("item")
        self._encoder = RequestEncoder(schema, vocabulary)
        self._caches = {
            field: _EncodingCache(Encoder([field], schema, vocabulary), samples.of(field).parsed)
            for field in schema.fields
        }

    def of(
        self,
        groups: Index,
        size: int,
        random: np.random.Generator | None = None,
        keep: NDArray[np.bool_] | None = None,
    ) -> Iterator[Batch]:
        """Yield the groups' rows in batches of about `size` rows, shuffled if `random` is given.

        `keep` is a mask over the groups' rows, for down-sampling. Requests are cut into pieces of one width, so that
        every batch is a fair sample and little of it is padding.
        """
        chosen = self.samples.rows_of(groups)
        sizes: Index = self.samples.sizes[groups]
        if keep is not None:
            chosen = chosen[keep]
            sizes = _kept_sizes(sizes, keep)
        if not len(chosen):
            return
        for field, cache in self._caches.items():  # encoding all values at once is quicker than batch by batch
            cache.prepare(np.flatnonzero(self.samples.code_counts(field, groups)))
        width = _piece_width(sizes, size)
        ends: Index = sizes.cumsum()
        owners, starts = _cut_into_pieces(sizes, ends, width)
        order: Index = np.arange(len(owners)) if random is None else random.permutation(len(owners))
        offsets: Index = np.arange(width)
        batch_count = min(len(order), -(-len(chosen) // size))
        batches: list[Index] = np.array_split(order, batch_count)
        for pieces in batches:
            owner: Index = owners[pieces]
            end: Index = ends[owner, None]
            places: Index = starts[pieces, None] + offsets
            padded: Index = np.minimum(places, end - 1)
            rows: Index = chosen[padded]
            yield Batch(self.inputs(groups[owner], rows), rows, places < end)

    def inputs(self, groups: Index, rows: Index) -> Inputs:
        """Encode the network's inputs for the users of `groups` [B] and the items of `rows` [B, N]."""
        samples, schema = self.samples, self.schema
        user = self._gather(schema.per_request, lambda field: samples.of(field).codes[groups[:, None]])
        items = self._gather(schema.per_candidate, lambda field: samples.of(field).codes[rows])
        inputs = self._encoder.inputs(user, items, samples.moments[groups, None, None])
        if schema.counters:
            inputs |= self._encoder.counter_inputs(self._counters.take(rows, 1))
        if schema.user_counters:
            inputs |= self._user_counter_inputs(groups, rows)
        times = samples.times[groups]
        for group, event in schema.sequences.items():
            clicked, moments, mask = samples.sequences[event].recent(groups, schema.history_length)
            codes = {field: samples.of(field).at(clicked, times[:, None]) for field in schema.per_history_entry}
            history = self._gather(schema.per_history_entry, codes.__getitem__)
            inputs |= self._encoder.history_inputs(group, history, mask, moments)
        return inputs

    def heads(
        self, groups: Index, scorer: Callable[[Inputs], NDArray[np.float32]], size: int = 1024
    ) -> NDArray[np.float32]:
        """Score the groups batch by batch. The result is [rows, heads], in the order of `samples.rows_of(groups)`."""
        found: list[NDArray[np.float32]] = [np.zeros((0, len(self.schema.heads)), np.float32)]
        found += [scorer(batch.inputs)[batch.mask] for batch in self.of(groups, size)]
        return np.concatenate(found)

    def unknown_rate(self, field: Field, groups: Index) -> float:
        """Return the OOV rate: the share of the field's values in the groups' rows that the vocabulary lacks."""
        counts = self.samples.code_counts(field, groups)
        codes: Index = np.flatnonzero(counts)
        counts = counts[codes]
        rows = self._caches[field].take(codes).rows
        unknown_by_code: Index = (rows == self.schema.unknown_row(field)).sum(axis=1)
        known_by_code: Index = (rows >= self.schema.reserved_rows).sum(axis=1)
        unknown = float(counts @ unknown_by_code)
        known = float(counts @ known_by_code)
        return unknown / max(1, unknown + known)

    def _user_counter_inputs(self, groups: Index, rows: Index) -> Inputs:
        samples, fields, caches = self.samples, self.schema.per_affinity, self._caches
        recent = [samples.user_events[event].recent(groups, entries_read(event)) for event in self.schema.user_counters]
        items, times, mask = (np.concatenate(parts, 1) for parts in zip(*recent, strict=True))
        known_at = samples.times[groups, None]
        entries = Items(items, [caches[field].first_values(samples.of(field).at(items, known_at)) for field in fields])
        values = [caches[field].first_values(samples.of(field).codes[rows]) for field in fields]
        events = UserEvents(entries, times, mask, [part.shape[1] for part, _, _ in recent])
        return user_counter_inputs(self.schema, events, Items(self._items[rows], values), samples.moments[groups, None])

    def _gather(self, fields: Sequence[Field], codes: Callable[[Field], Index]) -> Encoded:
        """Put the fields' encoded values side by side. `codes` says which values of each field to take."""
        parts = [self._caches[field].take(codes(field)) for field in fields] or [self._encoder.user.empty(0)]
        return Encoded._make(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))


def _kept_sizes(sizes: Index, keep: NDArray[np.bool_]) -> Index:
    """Count the rows of each group that `keep` leaves."""
    group_of_row: Index = np.arange(len(sizes)).repeat(sizes)
    group_of_row = group_of_row[keep]
    return np.bincount(group_of_row, minlength=len(sizes))


def _cut_into_pieces(sizes: Index, ends: Index, width: int) -> tuple[Index, Index]:
    """Cut groups of consecutive rows into pieces of at most `width` rows. Return each piece's group and first row."""
    counts: Index = -(-sizes // width)
    owners: Index = np.arange(len(sizes)).repeat(counts)
    first_pieces: Index = counts.cumsum() - counts
    # Piece k starts k - first_pieces[group] widths into its group, so all but k * width depends on the group alone.
    bases: Index = ends - sizes - first_pieces * width
    starts: Index = np.arange(len(owners)) * width
    starts += bases[owners]
    return owners, starts


def _piece_width(sizes: Index, batch_size: int) -> int:
    """Choose the width of pieces at which groups of these sizes cost the least to compute."""
    distinct_sizes, counts = np.unique(sizes, return_counts=True)
    widest = max(1, min(_MAX_WIDTH, int(distinct_sizes[-1]), batch_size // 8))
    widths: Index = np.arange(1, widest + 1)
    pieces_by_size: Index = -(-distinct_sizes // widths[:, None])
    pieces: Index = pieces_by_size @ counts
    # Padding costs what a real candidate does, and a piece's user side costs about as much as one more.
    costs: Index = pieces * (widths + 1)
    return int(costs.argmin()) + 1
