"""The one encoder: parsed values to embedding rows, and those to the network's inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, cycle, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features import counters
from rankd.features.ids import MISSING_ID, feature_ids
from rankd.features.parsing import parse
from rankd.features.schema import PADDING_ROW, Field, Schema
from rankd.features.vocabulary import Vocabulary

Inputs = dict[str, NDArray[Any]]
_BUCKETED = ("number", "time")
_VECTOR_LIMIT = 100.0  # in units of the training data's spread; keeps any finite input from overflowing


class Encoded(NamedTuple):
    """Users or items along the leading axes, their fields side by side along the last."""

    rows: NDArray[np.int32]  # embedding rows: one column a field, max_values for tags and text
    times: NDArray[np.float64]  # these become rows only at the moment of a request
    dense: NDArray[np.float32]  # vectors and dense numbers

    def at(self, index: Any) -> Encoded:
        return Encoded(self.rows[index], self.times[index], self.dense[index])

    def take(self, index: NDArray[np.intp] | list[int]) -> Encoded:
        return Encoded(self.rows.take(index, 0), self.times.take(index, 0), self.dense.take(index, 0))

    def put(self, index: Any, values: Encoded) -> None:
        self.rows[index], self.times[index], self.dense[index] = values


class Buckets:
    def __init__(self, field: Field) -> None:
        self.edges = np.array(field.edges)
        names = [f"{field.side} {k}" for k in range(len(field.edges) + 1)]
        self._ids = np.array(feature_ids(repeat(field.name), names), np.uint64)

    def ids(self, values: NDArray[np.float64]) -> NDArray[np.uint64]:
        """The FeatureID of each number's or age's bucket."""
        return np.where(np.isnan(values), np.uint64(MISSING_ID), self._ids[self.edges.searchsorted(values, "right")])


def _spans(widths: Sequence[int]) -> list[slice]:
    return [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]


class Encoder:
    """Encodes some of a schema's fields."""

    def __init__(self, fields: Sequence[Field], schema: Schema, vocabulary: Vocabulary) -> None:
        self.fields, self._schema, self._vocabulary = tuple(fields), schema, vocabulary
        widths = [field.max_values if field.multi_valued else int(not field.dense) for field in fields]
        self._rows = _spans(widths)
        self._times = _spans([int(field.type == "time") for field in fields])
        self._dense = _spans([field.dense_width for field in fields])
        self._widths = sum(widths), sum(f.type == "time" for f in fields), sum(f.dense_width for f in fields)
        self._unknown = np.repeat([schema.unknown_row(field) for field in fields], widths).astype(np.int32)
        self._absent = np.full(sum(widths), PADDING_ROW, np.int32)
        for field, span in zip(fields, self._rows, strict=True):
            self._absent[span][:1] = schema.missing_row(field)
        self._buckets = {k: Buckets(f) for k, f in enumerate(fields) if f.type in _BUCKETED}
        self._clocks = [k for k, field in enumerate(fields) if field.type == "time"]
        self._vectors = [k for k, field in enumerate(fields) if field.type == "vector"]
        categories = [field for field in fields if field.type == "category"]
        self._categories, self._namespaces = [f.name for f in categories], [f.namespace for f in categories]
        self._category_columns = self.columns(categories)
        self._others = [(k, field) for k, field in enumerate(fields) if field.type != "category"]
        self._single = self.columns([field for field in fields if not field.multi_valued])
        self._lists = [span for field, span in zip(fields, self._rows, strict=True) if field.multi_valued]

    def empty(self, count: int) -> Encoded:
        rows, times, dense = ((count, width) for width in self._widths)
        return Encoded(np.zeros(rows, np.int32), np.zeros(times), np.zeros(dense, np.float32))

    def encode(self, parsed: Sequence[NDArray[Any]], count: int) -> Encoded:
        """`count` records, from the result of `parse` for each field."""
        return self._encode(dict(enumerate(parsed)), np.zeros((count, self._widths[0]), np.uint64))

    def read(self, records: Sequence[Mapping[str, object]], *, strict: bool) -> Encoded:
        """Records of raw values. A bad value raises ValueError, or is missing if not `strict`."""

        def parsed(fields: Iterable[tuple[int, Field]]) -> dict[int, NDArray[Any]]:
            return {k: parse(f, [record.get(f.name) for record in records], strict=strict) for k, f in fields}

        try:  # most fields are categories, and an array for each would cost more than its hash
            found = feature_ids(cycle(self._namespaces), [r.get(name) for r in records for name in self._categories])
        except ValueError:
            return self.encode(list(parsed(enumerate(self.fields)).values()), len(records))
        block = np.array(found, np.uint64).reshape(len(records), len(self._categories))
        if not self._others:
            return self._encode({}, block)
        ids = np.zeros((len(records), self._widths[0]), np.uint64)
        ids[:, self._category_columns] = block
        return self._encode(parsed(self._others), ids)

    def _encode(self, parsed: Mapping[int, NDArray[Any]], ids: NDArray[np.uint64]) -> Encoded:
        times, dense = np.zeros((len(ids), self._widths[1])), np.zeros((len(ids), self._widths[2]), np.float32)
        for k, values in parsed.items():
            field = self.fields[k]
            if field.type == "time":
                times[:, self._times[k]] = values
            elif field.type == "vector":
                dense[:, self._dense[k]] = np.nan_to_num(values / field.scale).clip(-_VECTOR_LIMIT, _VECTOR_LIMIT)
            elif field.dense:
                dense[:, self._dense[k]] = self._rank(k, values)
            else:
                start = self._rows[k].start
                ids[:, start : start + values.shape[1]] = self._buckets[k].ids(values) if k in self._buckets else values
        if np.count_nonzero(ids) == ids.size:
            rows = self._vocabulary.rows(ids, self._unknown)
        else:
            rows = np.where(present := ids != MISSING_ID, self._unknown, self._absent)
            rows[present] = self._vocabulary.rows(ids[present], rows[present])
        for k in self._vectors:  # the projected vector stands in for an embedding
            rows[~np.isnan(parsed[k][:, 0]), self._rows[k]] = PADDING_ROW
        return Encoded(rows, times, dense)

    def overwrite(self, target: Encoded, index: NDArray[np.intp], field: int, parsed: NDArray[Any]) -> None:
        """Give `target`'s records at `index` other values for one field."""
        source = self.alone[field].encode([parsed], len(index))
        for k, spans in enumerate((self._rows, self._times, self._dense)):
            if source[k].size:
                target[k][index, spans[field]] = source[k]

    @cached_property
    def alone(self) -> list[Encoder]:
        """An encoder for each field by itself."""
        return [Encoder([field], self._schema, self._vocabulary) for field in self.fields]

    def columns(self, fields: Sequence[Field]) -> NDArray[np.intp]:
        """The columns of `rows` that hold these fields."""
        every = np.arange(self._widths[0])
        return np.concatenate([every[:0], *(every[self._rows[self.fields.index(field)]] for field in fields)])

    def count_unknown(self, rows: NDArray[np.int32]) -> list[tuple[Field, int, int]]:
        """For rows [n, ·]: each field, how many of its values are unknown, and how many there are."""
        columns, found = np.ascontiguousarray(rows.T), []  # numpy is slow to count along an axis
        unknown, known = columns == self._unknown[:, None], columns >= self._schema.reserved_rows
        for field, span in zip(self.fields, self._rows, strict=True):
            count = int(np.count_nonzero(unknown[span]))
            found.append((field, count, count + int(np.count_nonzero(known[span]))))
        return found

    def ages(self, times: NDArray[np.float64], now: Any) -> Iterator[tuple[int, NDArray[np.int32]]]:
        """For each time field, its column of `rows`, and the rows of the records' ages at the moments `now`."""
        for k in self._clocks:
            ids, span = self._buckets[k].ids(now - times[..., self._times[k]]), self._rows[k]
            known = self._vocabulary.rows(ids, self._unknown[span])
            yield span.start, np.where(ids == MISSING_ID, self._absent[span], known)[..., 0]

    def rows_at(self, encoded: Encoded, now: Any) -> NDArray[np.int32]:
        """A copy of the records' rows, with those of their ages."""
        rows = encoded.rows.copy()
        for column, ages in self.ages(encoded.times, now):
            rows[..., column] = ages
        return rows

    def inputs(self, group: str, encoded: Encoded, now: Any) -> Inputs:
        """The graph's inputs for records [B, n, …] at the moments `now`, a scalar or [B, 1, 1]."""
        rows = encoded.rows
        inputs: Inputs = {}
        if len(self._single):
            single = inputs[f"{group}.rows"] = rows.take(self._single, 2) if self._lists or self._clocks else rows
            for column, ages in self.ages(encoded.times, now):
                single[..., self._single.searchsorted(column)] = ages
        for k, span in enumerate(self._lists):
            longest = max(1, np.count_nonzero(rows[..., span].any(axis=(0, 1))))
            inputs[f"{group}.list{k}"] = np.ascontiguousarray(rows[..., span][..., :longest])
        if self._widths[2]:
            inputs[f"{group}.dense"] = encoded.dense
        return inputs

    def _rank(self, field: int, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """A number's place among the training quantiles, from -1 to 1, and whether it is missing."""
        edges = self._buckets[field].edges
        place = np.interp(values, edges, np.linspace(-1, 1, len(edges))) if len(edges) else np.zeros_like(values)
        return np.hstack([np.nan_to_num(place), np.isnan(values)])


class RequestEncoder:
    """The encoders of a request's two sides, and of history entries: items, of which the network reads some fields."""

    def __init__(self, schema: Schema, vocabulary: Vocabulary) -> None:
        self.user = Encoder(schema.per_request, schema, vocabulary)
        self.item = Encoder(schema.per_candidate, schema, vocabulary)
        self.history = Encoder(schema.per_history_entry, schema, vocabulary)
        self._schema = schema
        self._history_columns = self.item.columns(schema.per_history_entry)

    def as_history(self, items: Encoded) -> Encoded:
        return Encoded(items.rows.take(self._history_columns, -1), items.times[..., :0], items.dense[..., :0])

    def inputs(self, user: Encoded, items: Encoded, now: Any) -> Inputs:
        """From users [B, 1, …] and their candidates [B, N, …]."""
        return self.user.inputs("user", user, now) | self.item.inputs("item", items, now)

    def history_inputs(
        self, group: str, entries: Encoded, mask: NDArray[Any], times: NDArray[Any] | None = None
    ) -> Inputs:
        """From entries [B, T, …], newest first, where `mask` [B, T] is false for padding.

        Entries without `times` are one session.
        """
        inputs = self.history.inputs(group, entries, None) | {f"{group}.mask": mask.astype(np.float32)}
        if (gap := self._schema.session_gap) and group == "history":
            inputs["history.sessions"] = sessions = np.zeros(mask.shape, np.float32)
            if times is not None:
                sessions[:, 1:] = (np.diff(times) < -gap).cumsum(axis=1)
        return inputs

    def counter_inputs(self, counts: NDArray[np.float32]) -> Inputs:
        """From `counters.as_of` of the candidates' states [B, N, counters, ·]."""
        found = counters.features(counts, self._schema.click_rate)
        return {"item.counters": found.reshape(*found.shape[:2], -1)}

    def blank(self) -> Inputs:
        """Inputs of the right names and shapes, all padding."""
        user, item, entry = (
            side.empty(1).take(np.zeros((1, 1), np.intp)) for side in (self.user, self.item, self.history)
        )
        history: Inputs = {}
        for group in self._schema.sequences:
            history |= self.history_inputs(group, entry, np.zeros((1, 1)))
        states = np.tile(counters.EMPTY, (1, 1, self._schema.counters, 1))
        return (
            self.inputs(user, item, 0)
            | history
            | (self.counter_inputs(counters.as_of(states, 0)) if states.size else {})
        )
