"""Event rows as samples: grouped by request, each holding only what was known before it."""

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
from rankd.store.records import Kind
from rankd_training.io.columns import Index
from rankd_training.samples import negatives
from rankd_training.samples.counters import BatchCounters, RowCounts
from rankd_training.samples.histories import BatchHistories, histories
from rankd_training.samples.point_in_time import Timeline, Times
from rankd_training.samples.requests import by_request, in_order, request_names, runs_of, spread
from rankd_training.samples.source import NOT_GIVEN, SampleSource, kind_of

_AT_ONCE = 2_000_000

Key = tuple[str, str]  # a field's side and name


class _ByOwner:
    """The codes of a field that never changes, looked up when they are read."""

    def __init__(self, known: Timeline, owners: Index) -> None:
        self._known, self._owners = known, owners

    def __getitem__(self, index: Index | slice) -> Index:
        return self._known.latest(self._owners[index], None)


class FieldValues(NamedTuple):
    """One field in the samples. Codes index `parsed`, where 0 is the missing value."""

    parsed: NDArray[Any]
    codes: Index | _ByOwner  # of each group for user and context fields, of each row for the others
    known: Timeline | None  # of each user or item over time; None for an id, which is its own code

    def at(self, owners: Index, times: Times) -> Index:
        return owners if self.known is None else self.known.latest(owners, times)


@dataclass(frozen=True)
class Samples:
    """Rows in time order. A group is the rows of a request that share their whole user side."""

    rows: pl.DataFrame  # the facts', with user, item and request as numbers; `serial` and `drawn`
    starts: Index  # each group's first row, and then the number of rows
    names: pl.Series  # of each group's request
    values: dict[Key, FieldValues]
    item_ids: pl.Series
    sequences: dict[str, BatchHistories]  # of each group, by event type
    heads: tuple[Head, ...]
    counts: RowCounts
    timed: bool
    has_requests: bool

    def __len__(self) -> int:
        return len(self.starts) - 1

    def of(self, field: Field) -> FieldValues:
        return self.values[field.side, field.name]

    def column(self, name: str) -> NDArray[Any]:
        return self.rows[name].to_numpy()

    @property
    def counters(self) -> NDArray[np.float32]:
        """[·, rows, counters], from `counters.as_of`."""
        return self.counts.array

    @cached_property
    def sizes(self) -> Index:
        return np.diff(self.starts)

    @cached_property
    def times(self) -> Times:
        """A group sees what arrived before its time."""
        return np.asarray(self.column("time").take(self.starts[:-1]), np.int64)

    @cached_property
    def moments(self) -> Times:
        """For ages."""
        return np.asarray(self.column("now").take(self.starts[:-1]), np.int64)

    @property
    def parts(self) -> NDArray[Any]:
        """Of each group."""
        return np.asarray(self.column("part").take(self.starts[:-1]))

    @cached_property
    def labels(self) -> NDArray[np.float32]:
        return self.column("label").astype(np.float32)

    @cached_property
    def targets(self) -> NDArray[np.float32]:
        """[rows, heads], NaN where a label is not known."""
        names = ["amount" if self.heads[0].regression else "label", *(f"label.{head.name}" for head in self.heads[1:])]
        if names == ["label"] and "label" in self.rows:
            return self.labels[:, None]
        blank = np.full(len(self.rows), np.nan, np.float32)
        return np.stack([self.column(name) if name in self.rows else blank for name in names], 1, dtype=np.float32)

    def without(self, labels: Collection[str]) -> Samples:
        """As they are before these labels are known."""
        return replace(self, rows=self.rows.drop([f"label.{name}" for name in labels], strict=False))

    @property
    def histories(self) -> BatchHistories:
        return next(iter(self.sequences.values()))

    @cached_property
    def weights(self) -> NDArray[np.float32]:
        return (
            self.column("weight").astype(np.float32)
            if "weight" in self.rows
            else np.broadcast_to(np.float32(1), len(self.rows))
        )

    @cached_property
    def positions(self) -> NDArray[np.float32] | None:
        """NaN for a row without one."""
        return self.column("position").astype(np.float32) if "position" in self.rows else None

    def codes(self, field: Field, groups: Index) -> Index:
        """Of each row of the groups."""
        found = self.of(field).codes
        return found[groups].repeat(self.sizes[groups]) if kind_of(field) == "user" else found[self.rows_of(groups)]

    def uses(self, field: Field, groups: Index) -> NDArray[np.float64]:
        """How many of the groups' rows have each code."""
        values = self.of(field)
        if kind_of(field) == "user":
            return np.bincount(values.codes[groups], self.sizes[groups], len(values.parsed)).astype(np.float64)
        parts = np.array_split(groups, 1 + self.sizes[groups].sum() // max(_AT_ONCE, len(values.parsed)))
        found = np.zeros(len(values.parsed))
        for part in parts:
            found += np.bincount(self.codes(field, part), minlength=len(found))
        return found

    def rows_of(self, groups: Index) -> Index:
        return spread(self.starts[groups], self.sizes[groups])


def build_samples(facts: SampleSource, schema: Schema, negatives_a_click: int, now: int = 0) -> Samples:
    """Rows without a time take place `now`."""
    ids = facts.ids()
    rows = by_request(facts.rows, ids, now)
    if facts.only_clicks and not schema.heads[0].regression:
        rows = _with_negatives(rows, "time" in facts.rows, negatives_a_click)
    rows = rows.with_row_index("serial")
    rows = rows if rows["request"].is_sorted() else rows.sort("request", maintain_order=True)
    rows, starts, values = _groups(rows, {field: _source(facts, field, schema, ids) for field in schema.per_request})
    for field in schema.per_candidate:
        values[field.side, field.name] = _values(_source(facts, field, schema, ids), "item", rows)
    past, requests, length = {}, rows[starts[:-1]], schema.history_length
    names = request_names(facts.rows[requests["row"]])
    for event in schema.history_events:
        past[event] = histories(facts.clicks.filter(bool(length), type=event), ids, requests, length)
        requests = requests.drop("history", strict=False)  # a request's own history replaces the first alone
    asked = rows.select("now", item="counted" if "counted" in rows else "item", arrival="time")
    counts = RowCounts(BatchCounters(facts, ids, schema.counter_fields) if schema.counters else None, asked)
    timed, has_requests = "time" in facts.rows, "request" in facts.rows or facts.only_clicks
    return Samples(rows, starts, names, values, ids["item"], past, schema.heads, counts, timed, has_requests)


class _FieldReader(NamedTuple):
    parsed: NDArray[Any]
    own: Index | None  # of the facts' rows
    known: Timeline | None


def _source(facts: SampleSource, field: Field, schema: Schema, ids: dict[Kind, pl.Series]) -> _FieldReader:
    kind = kind_of(field)
    if field.name != (schema.user_id if kind == "user" else schema.item_id):
        return _FieldReader(*facts.source(field, ids))
    parsed = parse(field, ids[kind].to_list())
    given, own, _ = facts.source(field, ids) if facts.has_own_ids else (parsed, None, None)
    if own is None:
        return _FieldReader(parsed, None, None)
    return _FieldReader(np.concatenate([parsed, given]), np.where(own == NOT_GIVEN, own, own + len(parsed)), None)


def _values(field: _FieldReader, kind: Kind, rows: pl.DataFrame) -> FieldValues:
    (parsed, own, known), owners = field, rows[kind].to_numpy()
    if own is None and known is not None and known.constant:
        return FieldValues(parsed, _ByOwner(known, owners), known)
    found = owners if known is None else known.latest(owners, rows["time"].to_numpy())
    if own is not None:
        own = own[rows["row"].to_numpy()]
        stands = own != NOT_GIVEN
        if known is None and kind == "user":  # a user's real id wins
            stands &= owners == 0
        elif known is not None and kind == "item":
            stands &= ~rows["drawn"].to_numpy()
        found = np.where(stands, own, found)
    return FieldValues(parsed, found, known)


def _groups(
    rows: pl.DataFrame, fields: dict[Field, _FieldReader]
) -> tuple[pl.DataFrame, Index, dict[Key, FieldValues]]:
    """The rows of a request that differ on the user side, as in the scroll depth, cannot share it."""
    source = rows["row"].to_numpy()
    runs = runs_of(chain([rows["request"].to_numpy()], (f.own[source] for f in fields.values() if f.own is not None)))
    first = rows[runs[:-1]]
    values: dict[Key, FieldValues] = {
        (field.side, field.name): _values(found, "user", first) for field, found in fields.items()
    }
    key = [*(found.codes[:] for found in values.values()), first["request"].to_numpy()]
    order = np.lexsort(key) if first["request"].is_duplicated().any() else np.arange(len(first))
    groups = runs_of(column[order] for column in key)
    values = {name: found._replace(codes=found.codes[order[groups[:-1]]]) for name, found in values.items()}
    return in_order(rows, runs, order), np.append(0, np.diff(runs)[order].cumsum())[groups], values


def _with_negatives(rows: pl.DataFrame, timed: bool, count: int) -> pl.DataFrame:
    """`counted` is the item whose counters a row reads.

    A click on an item that could not have been drawn reads those of one of its negatives. Its own would give the label
    away, and the model would learn that whatever nobody has clicked lately is sure to be clicked.
    """
    items, requests = rows["item"].to_numpy(), rows["request"].to_numpy().astype(np.intp)
    drawn, drawable = negatives.draw(items, requests, count, timed, np.random.default_rng(0))
    others = rows[np.repeat(np.arange(len(rows)), count)].with_columns(
        item=drawn.ravel().astype(np.int32), label=pl.lit(0, pl.Int8)
    )
    others = others.filter(pl.col("item") != 0).with_columns(drawn=True, counted="item")
    others = others.with_columns(pl.selectors.starts_with("label.") * 0)
    return pl.concat(
        [rows.with_columns(counted=np.where(drawable | (drawn[:, 0] == 0), items, drawn[:, 0])), others],
        how="vertical_relaxed",
    )
