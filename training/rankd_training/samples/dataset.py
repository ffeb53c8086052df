"""The training dataset, and how it is built: rows are grouped by request, and joined point-in-time to features."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.parsing import parse
from rankd.features.schema import Field, Head, Schema
from rankd.features.user_counters import entries_read
from rankd.store.records import RecordKind
from rankd_training.io.columns import Index
from rankd_training.samples import negatives
from rankd_training.samples.counters import BatchCounters, LazyCounters
from rankd_training.samples.histories import BatchHistories, build_histories
from rankd_training.samples.point_in_time import Timeline, Times
from rankd_training.samples.requests import by_request, concatenated_ranges, reorder_runs, request_names, run_boundaries
from rankd_training.samples.source import NOT_GIVEN, SampleSource, kind_of

_CHUNK_ROWS = 2_000_000

FieldKey = tuple[str, str]  # a field's side and name


class _StaticCodes:
    """The codes of a field whose values never change. They are looked up when read, which saves a code a row."""

    def __init__(self, stored: Timeline, owners: Index) -> None:
        self._stored = stored
        self._owners = owners

    def __getitem__(self, index: Index | slice) -> Index:
        return self._stored.latest(self._owners[index], None)


class FieldValues(NamedTuple):
    """One field of the samples, dictionary-encoded. A code is an index into `parsed`, and 0 is the missing value."""

    parsed: NDArray[Any]
    codes: Index | _StaticCodes  # one for each group in a user or context field, and one for each row in the others
    stored: Timeline | None  # each user's or item's code over time; None for an id, which is its own code

    def at(self, owners: Index, times: Times) -> Index:
        """Return the code that each of these users or items had just before its time."""
        return owners if self.stored is None else self.stored.latest(owners, times)


@dataclass(frozen=True)
class Samples:
    """The dataset that a model learns from: labelled rows in time order, each with what was known before it.

    A row is one shown item. A group is those rows of a request that share all their user and context values, which is
    usually the whole request. The length of the samples is the number of groups.

    `rows` has the columns of `SampleSource.rows`, with users, items and requests as numbers. It also has `drawn`, which
    marks sampled negatives, and `serial`, which identifies a row among samples of one source built for other schemas.
    """

    rows: pl.DataFrame
    starts: Index  # each group's first row, and then the number of rows
    names: pl.Series  # the name of each group's request
    values: dict[FieldKey, FieldValues]
    item_ids: pl.Series  # the id that each item's number stands for
    sequences: dict[str, BatchHistories]  # the groups' histories, by event type
    user_events: dict[str, BatchHistories]  # the same for the user's counters, which ignore a request's own history
    heads: tuple[Head, ...]
    lazy_counters: LazyCounters
    timed: bool  # the source gave each row a time
    has_requests: bool  # rows can be ranked against each other within requests

    def __len__(self) -> int:
        return len(self.starts) - 1

    def of(self, field: Field) -> FieldValues:
        """Return one field's values."""
        return self.values[field.side, field.name]

    def column(self, name: str) -> NDArray[Any]:
        """Return a column of `rows` as an array."""
        return self.rows[name].to_numpy()

    @property
    def counters(self) -> NDArray[np.float32]:
        """The state of each row's counters, [WIDTH, rows, counters], as `BatchCounters.as_of` gives it."""
        return self.lazy_counters.array

    @cached_property
    def sizes(self) -> Index:
        """The number of rows in each group."""
        return np.diff(self.starts)

    @cached_property
    def times(self) -> Times:
        """Each group's time. A group sees only what arrived before it."""
        return np.asarray(self.column("time").take(self.starts[:-1]), np.int64)

    @cached_property
    def moments(self) -> Times:
        """Each group's own idea of the current time, from which ages are measured."""
        return np.asarray(self.column("now").take(self.starts[:-1]), np.int64)

    @property
    def parts(self) -> NDArray[Any]:
        """Each group's `part`, which tells the file or the period that it came from."""
        return np.asarray(self.column("part").take(self.starts[:-1]))

    @cached_property
    def labels(self) -> NDArray[np.float32]:
        """Each row's click label, 0 or 1."""
        return self.column("label").astype(np.float32)

    @cached_property
    def targets(self) -> NDArray[np.float32]:
        """What each head learns, [rows, heads], with NaN where a label is not known."""
        names = ["amount" if self.heads[0].regression else "label", *(f"label.{head.name}" for head in self.heads[1:])]
        if names == ["label"] and "label" in self.rows:
            return self.labels[:, None]
        blank = np.full(len(self.rows), np.nan, np.float32)
        columns: list[NDArray[Any]] = [self.column(name) if name in self.rows else blank for name in names]
        return np.stack(columns, 1, dtype=np.float32)

    def without(self, labels: Collection[str]) -> Samples:
        """Return the samples as they are before these auxiliary labels are known."""
        return replace(self, rows=self.rows.drop([f"label.{name}" for name in labels], strict=False))

    @property
    def histories(self) -> BatchHistories:
        """The histories of the first event type, which is usually the click."""
        return next(iter(self.sequences.values()))

    @cached_property
    def weights(self) -> NDArray[np.float32]:
        """Each row's weight in the loss, which is 1 unless the log has weights."""
        if "weight" in self.rows:
            return self.column("weight").astype(np.float32)
        return np.broadcast_to(np.float32(1), len(self.rows))

    @cached_property
    def positions(self) -> NDArray[np.float32] | None:
        """Each row's position in its list, or NaN for a row without one. It is None if the log has no positions."""
        return self.column("position").astype(np.float32) if "position" in self.rows else None

    def codes(self, field: Field, groups: Index) -> Index:
        """Return the field's code for each row of the groups."""
        found = self.of(field).codes
        return found[groups].repeat(self.sizes[groups]) if kind_of(field) == "user" else found[self.rows_of(groups)]

    def code_counts(self, field: Field, groups: Index) -> NDArray[np.float64]:
        """Count how many of the groups' rows have each of the field's codes."""
        values = self.of(field)
        if kind_of(field) == "user":
            return np.bincount(values.codes[groups], self.sizes[groups], len(values.parsed)).astype(np.float64)
        row_count = int(self.sizes[groups].sum())
        chunks: list[Index] = np.array_split(groups, 1 + row_count // max(_CHUNK_ROWS, len(values.parsed)))
        counts = np.zeros(len(values.parsed))
        for chunk in chunks:
            counts += np.bincount(self.codes(field, chunk), minlength=len(counts))
        return counts

    def rows_of(self, groups: Index) -> Index:
        """Return the numbers of the groups' rows, group after group."""
        return concatenated_ranges(self.starts[groups], self.sizes[groups])


def build_samples(source: SampleSource, schema: Schema, negatives_per_click: int, now: int = 0) -> Samples:
    """Group a source's rows by request, and join each to the features, histories and counters known before it.

    If the rows are all clicks, negatives are drawn for them. Rows that have no time take place at `now`.
    """
    ids = source.ids()
    timed = "time" in source.rows
    rows = by_request(source.rows, ids, now)
    if source.only_clicks and not schema.heads[0].regression:
        rows = negatives.with_negatives(rows, timed, negatives_per_click)
    rows = rows.with_row_index("serial")
    if not rows["request"].is_sorted():
        rows = rows.sort("request", maintain_order=True)
    rows, starts, values = _group_by_user_side(
        rows, {field: _read_field(source, field, schema, ids) for field in schema.per_request}
    )
    for field in schema.per_candidate:
        values[field.side, field.name] = _join_field(_read_field(source, field, schema, ids), "item", rows)
    requests = rows[starts[:-1]]
    names = request_names(source.rows[requests["row"]])
    length = schema.history_length
    sequences = {}
    for event in schema.history_events:
        sequences[event] = build_histories(source.clicks.filter(length > 0, type=event), ids, requests, length)
        requests = requests.drop("history", strict=False)  # a request's own history replaces only the first type's
    user_events = {
        event: build_histories(source.history_entries(event), ids, requests, entries_read(event))
        for event in schema.user_counters
    }
    counter_rows = rows.select("now", item="counted" if "counted" in rows else "item", arrival="time")
    counters = BatchCounters(source, ids, schema.counter_fields) if schema.counters else None
    return Samples(
        rows=rows,
        starts=starts,
        names=names,
        values=values,
        item_ids=ids["item"],
        sequences=sequences,
        user_events=user_events,
        heads=schema.heads,
        lazy_counters=LazyCounters(counters, counter_rows),
        timed=timed,
        has_requests="request" in source.rows or source.only_clicks,
    )


class _UnjoinedField(NamedTuple):
    """A `FieldSource`, except that the user's or the item's id has no `stored` values, being its own code."""

    parsed: NDArray[Any]
    inline: Index | None
    stored: Timeline | None


def _read_field(source: SampleSource, field: Field, schema: Schema, ids: dict[RecordKind, pl.Series]) -> _UnjoinedField:
    """Read a field from the source. The values of an id field are `ids`, followed by any that rows give inline."""
    kind = kind_of(field)
    if field.name != (schema.user_id if kind == "user" else schema.item_id):
        return _UnjoinedField(*source.read_field(field, ids))
    parsed = parse(field, ids[kind].to_list())
    if source.has_own_ids:
        given, inline, _ = source.read_field(field, ids)
        if inline is not None:
            shifted: Index = np.where(inline == NOT_GIVEN, inline, inline + len(parsed))
            return _UnjoinedField(np.concatenate([parsed, given]), shifted, None)
    return _UnjoinedField(parsed, None, None)


def _join_field(field: _UnjoinedField, kind: RecordKind, rows: pl.DataFrame) -> FieldValues:
    """Do one field's point-in-time join. A row takes its inline value, or else what was stored before its time."""
    parsed, inline, stored = field
    owners = rows[kind].to_numpy()
    if inline is None and stored is not None and stored.constant:
        return FieldValues(parsed, _StaticCodes(stored, owners), stored)
    found = owners if stored is None else stored.latest(owners, rows["time"].to_numpy())
    if inline is not None:
        inline = inline[rows["row"].to_numpy()]
        use_inline = inline != NOT_GIVEN
        if stored is None and kind == "user":  # a user's real id wins over an inline one
            use_inline &= owners == 0
        elif stored is not None and kind == "item":  # a drawn negative must not take the clicked item's values
            use_inline &= ~rows["drawn"].to_numpy()
        found = np.where(use_inline, inline, found)
    return FieldValues(parsed, found, stored)


def _group_by_user_side(
    rows: pl.DataFrame, fields: dict[Field, _UnjoinedField]
) -> tuple[pl.DataFrame, Index, dict[FieldKey, FieldValues]]:
    """Split the requests into groups, and join the user and context `fields` to each group.

    Rows of one request that differ on the user side, as in the scroll depth, cannot share a group.
    Return the reordered rows, where each group starts, and the fields' values.
    """
    source_rows: Index = rows["row"].to_numpy()
    inline_codes = (field.inline[source_rows] for field in fields.values() if field.inline is not None)
    runs = run_boundaries(chain([rows["request"].to_numpy()], inline_codes))
    first_rows = rows[runs[:-1]]
    values: dict[FieldKey, FieldValues] = {
        (field.side, field.name): _join_field(unjoined, "user", first_rows) for field, unjoined in fields.items()
    }
    # Sorting brings together the runs of a request that have the same user side. The last key sorts first.
    keys: list[Index] = [found.codes[:] for found in values.values()]
    keys.append(first_rows["request"].to_numpy())
    order: Index = np.lexsort(keys) if first_rows["request"].is_duplicated().any() else np.arange(len(first_rows))
    groups = run_boundaries(column[order] for column in keys)
    first_runs: Index = order[groups[:-1]]
    values = {key: found._replace(codes=found.codes[first_runs]) for key, found in values.items()}
    del first_runs  # reordering the rows is the peak of memory
    return reorder_runs(rows, runs, order), _boundaries_after_reordering(runs, order)[groups], values


def _boundaries_after_reordering(runs: Index, order: Index) -> Index:
    """Return where each run starts once the runs are in this order, and then the number of rows."""
    sizes: Index = np.diff(runs)
    sizes = sizes[order]
    ends: Index = sizes.cumsum(out=sizes)
    return np.append(0, ends)
