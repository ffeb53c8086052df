"""The one encoder of training and serving: it turns values into embedding rows, and those into the network's inputs.

The shape letters are B for requests, N for a request's candidates, and T for the length of a history.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, cycle, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features import counters, user_counters
from rankd.features.ids import MISSING_ID, feature_ids
from rankd.features.parsing import parse
from rankd.features.schema import PADDING_ROW, Field, Schema
from rankd.features.unknown_ids import RowLookup
from rankd.features.vocabulary import Vocabulary

Inputs = dict[str, NDArray[Any]]  # the network's inputs, by their names in the graph
_BUCKETED_TYPES = ("number", "time")
_VECTOR_LIMIT = 100.0  # in units of the training data's spread; keeps any finite input from overflowing


class Encoded(NamedTuple):
    """Encoded users or items. They lie along the leading axes, and their fields lie side by side along the last."""

    rows: NDArray[np.int32]  # embedding rows: one column for a field, or max_values for tags and text
    times: NDArray[np.float64]  # a time is read as an age, so it gets its row only at the moment of a request
    dense: NDArray[np.float32]  # vectors and dense numbers

    def at(self, index: Any) -> Encoded:
        """Apply a numpy index to each of the arrays."""
        return Encoded(self.rows[index], self.times[index], self.dense[index])

    def take(self, index: NDArray[np.intp] | list[int]) -> Encoded:
        """Copy the records at these indices of the first axis."""
        return Encoded(self.rows.take(index, 0), self.times.take(index, 0), self.dense.take(index, 0))

    def put(self, index: Any, values: Encoded) -> None:
        """Overwrite the records at `index`."""
        self.rows[index], self.times[index], self.dense[index] = values


class Buckets:
    """The quantile buckets of a number or a time field. Each bucket has a FeatureID, as a category's value has."""

    def __init__(self, field: Field) -> None:
        self.edges = np.array(field.edges)
        names = [f"{field.side} {k}" for k in range(len(field.edges) + 1)]
        self._ids = np.array(feature_ids(repeat(field.name), names), np.uint64)

    def ids(self, values: NDArray[np.float64]) -> NDArray[np.uint64]:
        """The FeatureID of each number's or age's bucket, or MISSING_ID for NaN."""
        return np.where(np.isnan(values), np.uint64(MISSING_ID), self._ids[self.edges.searchsorted(values, "right")])

    def quantile_ranks(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Two columns for numbers [n, 1]: the rank among the training quantiles from -1 to 1, and 1 if it is NaN."""
        edges = self.edges
        ranks = np.interp(values, edges, np.linspace(-1, 1, len(edges))) if len(edges) else np.zeros_like(values)
        return np.hstack([np.nan_to_num(ranks), np.isnan(values)])


def _spans(widths: Sequence[int]) -> list[slice]:
    """The columns of parts of these widths, when they are laid side by side."""
    return [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]


class Encoder:
    """Encodes some of a schema's fields, such as those of the user or those of an item."""

    def __init__(self, fields: Sequence[Field], schema: Schema, vocabulary: Vocabulary) -> None:
        self.fields = tuple(fields)
        self._schema = schema
        self._vocabulary = vocabulary

        # Each field has a span of columns, which may be empty, in each of the three arrays of `Encoded`.
        row_widths = [field.max_values if field.multi_valued else int(not field.dense) for field in fields]
        time_widths = [int(field.type == "time") for field in fields]
        dense_widths = [field.dense_width for field in fields]
        self._row_spans, self._row_width = _spans(row_widths), sum(row_widths)
        self._time_spans, self._time_width = _spans(time_widths), sum(time_widths)
        self._dense_spans, self._dense_width = _spans(dense_widths), sum(dense_widths)
        self._lookup = RowLookup(fields, self._row_spans, schema, vocabulary)

        # These name fields by their index in `fields`.
        self._buckets = {k: Buckets(field) for k, field in enumerate(fields) if field.type in _BUCKETED_TYPES}
        self._time_fields = [k for k, field in enumerate(fields) if field.type == "time"]
        self._vector_fields = [k for k, field in enumerate(fields) if field.type == "vector"]
        self._non_categories = [(k, field) for k, field in enumerate(fields) if field.type != "category"]

        categories = [field for field in fields if field.type == "category"]
        self._category_names = [field.name for field in categories]
        self._category_namespaces = [field.namespace for field in categories]
        self._category_columns = self.columns(categories)
        self._single_columns = self.columns([field for field in fields if not field.multi_valued])
        self._list_spans = [span for field, span in zip(fields, self._row_spans, strict=True) if field.multi_valued]

    def empty(self, count: int) -> Encoded:
        """`count` records that are all padding."""
        return Encoded(
            np.zeros((count, self._row_width), np.int32),
            np.zeros((count, self._time_width)),
            np.zeros((count, self._dense_width), np.float32),
        )

    def encode(self, parsed: Sequence[NDArray[Any]], count: int) -> Encoded:
        """Encode `count` records from the result of `parse` for each field."""
        return self._encode(dict(enumerate(parsed)), np.zeros((count, self._row_width), np.uint64))

    def read(self, records: Sequence[Mapping[str, object]], *, strict: bool) -> Encoded:
        """Parse and encode records of raw values. A bad value raises ValueError, or is missing if not `strict`."""

        def parsed(fields: Iterable[tuple[int, Field]]) -> dict[int, NDArray[Any]]:
            return {k: parse(f, [record.get(f.name) for record in records], strict=strict) for k, f in fields}

        # Most fields are categories, and an array for each would cost more than its hash, so they are hashed together.
        values = [record.get(name) for record in records for name in self._category_names]
        try:
            hashed = feature_ids(cycle(self._category_namespaces), values)
        except ValueError:  # only `parse` can tell which value is bad
            return self.encode(list(parsed(enumerate(self.fields)).values()), len(records))
        category_ids = np.array(hashed, np.uint64).reshape(len(records), len(self._category_names))
        if not self._non_categories:
            return self._encode({}, category_ids)
        ids = np.zeros((len(records), self._row_width), np.uint64)
        ids[:, self._category_columns] = category_ids
        return self._encode(parsed(self._non_categories), ids)

    def _encode(self, parsed: Mapping[int, NDArray[Any]], ids: NDArray[np.uint64]) -> Encoded:
        """`ids` already holds the FeatureIDs of the fields that `parsed` lacks."""
        times = np.zeros((len(ids), self._time_width))
        dense = np.zeros((len(ids), self._dense_width), np.float32)
        for k, values in parsed.items():
            field = self.fields[k]
            if field.type == "time":
                times[:, self._time_spans[k]] = values
            elif field.type == "vector":
                dense[:, self._dense_spans[k]] = np.nan_to_num(values / field.scale).clip(-_VECTOR_LIMIT, _VECTOR_LIMIT)
            elif field.dense:
                dense[:, self._dense_spans[k]] = self._buckets[k].quantile_ranks(values)
            else:
                start = self._row_spans[k].start
                ids[:, start : start + values.shape[1]] = self._buckets[k].ids(values) if k in self._buckets else values
        rows = self._lookup.rows_or_defaults(ids)
        for k in self._vector_fields:  # where there is a vector, its projection stands in for an embedding
            rows[~np.isnan(parsed[k][:, 0]), self._row_spans[k]] = PADDING_ROW
        return Encoded(rows, times, dense)

    def overwrite(self, target: Encoded, index: NDArray[np.intp], field: int, parsed: NDArray[Any]) -> None:
        """Give `target`'s records at `index` other values for the field at that place in `fields`."""
        source = self._field_encoders[field].encode([parsed], len(index))
        for k, spans in enumerate((self._row_spans, self._time_spans, self._dense_spans)):
            if source[k].size:
                target[k][index, spans[field]] = source[k]

    @cached_property
    def _field_encoders(self) -> list[Encoder]:
        return [Encoder([field], self._schema, self._vocabulary) for field in self.fields]

    def columns(self, fields: Sequence[Field]) -> NDArray[np.intp]:
        """The columns of `Encoded.rows` that hold these fields."""
        every = np.arange(self._row_width)
        return np.concatenate([every[:0], *(every[self._row_spans[self.fields.index(field)]] for field in fields)])

    def count_unknown(self, rows: NDArray[np.int32]) -> list[tuple[Field, int, int]]:
        """The OOV count of each field, as `RowLookup.count_unknown` gives it."""
        return self._lookup.count_unknown(rows)

    def ages(self, times: NDArray[np.float64], now: Any) -> Iterator[tuple[int, NDArray[np.int32]]]:
        """For each time field, yield its column of `Encoded.rows`, and the rows of the records' ages at `now`."""
        for k in self._time_fields:
            ids = self._buckets[k].ids(now - times[..., self._time_spans[k]])
            span = self._row_spans[k]
            yield span.start, self._lookup.rows_or_defaults(ids, span)[..., 0]

    def rows_at(self, encoded: Encoded, now: Any) -> NDArray[np.int32]:
        """A copy of the records' rows, in which each time field has the row of its age at `now`."""
        rows = encoded.rows.copy()
        for column, ages in self.ages(encoded.times, now):
            rows[..., column] = ages
        return rows

    def inputs(self, group: str, encoded: Encoded, now: Any) -> Inputs:
        """The network's inputs for records [B, n, …], each named after `group`. `now` is a scalar or [B, 1, 1].

        The single-valued fields share one input. Each list field has its own, cut to the longest of these lists.
        """
        rows = encoded.rows
        inputs: Inputs = {}
        if len(self._single_columns):
            single = rows.take(self._single_columns, 2) if self._list_spans or self._time_fields else rows
            for column, ages in self.ages(encoded.times, now):
                single[..., self._single_columns.searchsorted(column)] = ages
            inputs[f"{group}.rows"] = single
        for k, span in enumerate(self._list_spans):
            longest = max(1, np.count_nonzero(rows[..., span].any(axis=(0, 1))))
            inputs[f"{group}.list{k}"] = np.ascontiguousarray(rows[..., span][..., :longest])
        if self._dense_width:
            inputs[f"{group}.dense"] = encoded.dense
        return inputs


class RequestEncoder:
    """The encoders of a whole request: one for the user and context, one for candidates, and one for history entries.

    A history entry is an item, of which the network reads only some fields.
    """

    def __init__(self, schema: Schema, vocabulary: Vocabulary) -> None:
        self.user = Encoder(schema.per_request, schema, vocabulary)
        self.item = Encoder(schema.per_candidate, schema, vocabulary)
        self.history = Encoder(schema.per_history_entry, schema, vocabulary)
        self._schema = schema
        self._history_columns = self.item.columns(schema.per_history_entry)
        self._affinity_columns = [self.item.columns([field])[: user_counters.MAX_TAGS] for field in schema.per_affinity]

    def as_history(self, items: Encoded) -> Encoded:
        """Cut encoded items down to the fields of a history entry."""
        return Encoded(items.rows.take(self._history_columns, -1), items.times[..., :0], items.dense[..., :0])

    def comparable(self, ids: NDArray[Any], rows: NDArray[np.int32]) -> user_counters.Items:
        """Cut items' rows [B, n, …] down to what the user's counters compare."""
        return user_counters.Items(ids, [rows.take(columns, 2) for columns in self._affinity_columns])

    def inputs(self, user: Encoded, items: Encoded, now: Any) -> Inputs:
        """The network's inputs for users [B, 1, …] and their candidates [B, N, …]."""
        return self.user.inputs("user", user, now) | self.item.inputs("item", items, now)

    def history_inputs(
        self, group: str, entries: Encoded, mask: NDArray[Any], times: NDArray[Any] | None = None
    ) -> Inputs:
        """The network's inputs for history entries [B, T, …], newest first. `mask` [B, T] is false for padding.

        For a model that reads sessions, a long gap in `times` starts a new one. Entries without times are one session.
        """
        inputs = self.history.inputs(group, entries, None) | {f"{group}.mask": mask.astype(np.float32)}
        if (gap := self._schema.session_gap) and group == "history":
            inputs["history.sessions"] = sessions = np.zeros(mask.shape, np.float32)
            if times is not None:
                sessions[:, 1:] = (np.diff(times) < -gap).cumsum(axis=1)
        return inputs

    def counter_inputs(self, counts: NDArray[np.float32]) -> Inputs:
        """The network's input for the candidates' counters, from `counters.as_of` of states [B, N, counters, ·]."""
        features = counters.features(counts, self._schema.click_rate)
        return {"item.counters": features.reshape(*features.shape[:2], -1)}

    def blank(self) -> Inputs:
        """Inputs of the right names and shapes for one candidate, all padding."""
        inputs = self.inputs(self.user.empty(1).at(None), self.item.empty(1).at(None), 0)
        for group in self._schema.sequences:
            inputs |= self.history_inputs(group, self.history.empty(1).at(None), np.zeros((1, 1)))
        if self._schema.counters:
            states = np.tile(counters.EMPTY, (1, 1, self._schema.counters, 1))
            inputs |= self.counter_inputs(counters.as_of(states, 0))
        if self._schema.user_counters:
            widths = zip(user_counters.INPUTS, user_counters.input_widths(self._schema), strict=True)
            inputs |= {name: np.zeros((1, 1, width), np.float32) for name, width in widths}
        return inputs
