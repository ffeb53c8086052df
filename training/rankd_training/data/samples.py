"""Event rows as samples: grouped by request, each holding only what was known before it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from rankd.features import counters
from rankd.features.parsing import parse
from rankd.features.schema import Field, Head, Schema
from rankd.store.records import Kind
from rankd_training.data import negatives
from rankd_training.data.columns import Index
from rankd_training.data.counts import CounterIds, states_at
from rankd_training.data.facts import NOT_GIVEN, Facts, codes, kind_of
from rankd_training.data.histories import Histories, histories
from rankd_training.data.timeline import Timeline, Times

_HELD_ONE_IN = 10


class Values(NamedTuple):
    """One field in the samples. Codes index `parsed`, where 0 is the missing value."""

    parsed: NDArray[Any]
    codes: Index  # of each group for user and context fields, of each row for the others
    known: Timeline | None  # of each user or item over time; None for an id, which is its own code

    def at(self, owners: Index, times: Times) -> Index:
        return owners if self.known is None else self.known.latest(owners, times)


@dataclass(frozen=True)
class Samples:
    """Rows in time order. A group is the rows of a request that share their whole user side."""

    rows: pl.DataFrame  # the facts', with user, item and request as numbers; `name` of the request, `serial`, `drawn`
    starts: Index  # each group's first row, and then the number of rows
    values: dict[tuple[str, str], Values]  # by side and name
    item_ids: pl.Series
    sequences: dict[str, Histories]  # of each group, by event type
    heads: tuple[Head, ...]
    counters: NDArray[np.float32]  # [·, rows, counters], from `counters.as_of`
    timed: bool
    has_requests: bool

    def __len__(self) -> int:
        return len(self.starts) - 1

    def of(self, field: Field) -> Values:
        return self.values[field.side, field.name]

    def column(self, name: str) -> NDArray[Any]:
        return self.rows[name].to_numpy()

    @cached_property
    def sizes(self) -> Index:
        return np.diff(self.starts)

    @cached_property
    def times(self) -> Times:
        """A group sees what arrived before its time."""
        return np.asarray(self.column("time")[self.starts[:-1]], np.int64)

    @cached_property
    def moments(self) -> Times:
        """For ages."""
        return np.asarray(self.column("now")[self.starts[:-1]], np.int64)

    @cached_property
    def labels(self) -> NDArray[np.float32]:
        return self.column("label").astype(np.float32)

    @cached_property
    def targets(self) -> NDArray[np.float32]:
        """[rows, heads], NaN where a label is not known."""
        names = ["amount" if self.heads[0].regression else "label", *(f"label.{head.name}" for head in self.heads[1:])]
        blank = np.full(len(self.rows), np.nan, np.float32)
        return np.stack([self.column(name) if name in self.rows else blank for name in names], 1, dtype=np.float32)

    def without(self, labels: Collection[str]) -> "Samples":
        """As they are before these labels are known."""
        return replace(self, rows=self.rows.drop([f"label.{name}" for name in labels], strict=False))

    @property
    def histories(self) -> Histories:
        return next(iter(self.sequences.values()))

    @cached_property
    def weights(self) -> NDArray[np.float32]:
        return self.column("weight").astype(np.float32) if "weight" in self.rows else np.ones_like(self.labels)

    @cached_property
    def positions(self) -> NDArray[np.float32] | None:
        """NaN for a row without one."""
        return self.column("position").astype(np.float32) if "position" in self.rows else None

    def held(self, groups: Index) -> NDArray[np.bool_]:
        """Which of them are the gate's."""
        return np.array([is_held(name) for name in self.rows["name"].gather(self.starts[groups])], bool)

    def codes(self, field: Field, groups: Index) -> Index:
        """Of each row of the groups."""
        per_group = kind_of(field) == "user"
        return self.of(field).codes[np.repeat(groups, self.sizes[groups]) if per_group else self.rows_of(groups)]

    def rows_of(self, groups: Index) -> Index:
        sizes = self.sizes[groups]
        return np.asarray(np.repeat(self.starts[groups] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum()))


def is_held(request: str) -> bool:
    return xxh3_64_intdigest(request.encode()) % _HELD_ONE_IN == 0


def build_samples(facts: Facts, schema: Schema, negatives_a_click: int, now: int = 0) -> Samples:
    """Rows without a time take place `now`."""
    ids = facts.ids()
    rows = _requests(facts.rows, ids, now)
    if facts.only_clicks and not schema.heads[0].regression:
        rows = _with_negatives(rows, "time" in facts.rows, negatives_a_click)
    rows = rows.with_row_index("serial")
    source, times = rows["row"].to_numpy(), rows["time"].to_numpy()
    values: dict[tuple[str, str], Values] = {}
    for field in schema.fields:
        kind = kind_of(field)
        owners = rows[kind].to_numpy()
        if field.name == (schema.user_id if kind == "user" else schema.item_id):
            parsed, found = parse(field, ids[kind].to_list()), owners
            if facts.has_own_ids:
                given, own, _ = facts.source(field, ids)
                stands = (own[source] != NOT_GIVEN) & ((owners == 0) | (kind == "item"))  # a user's real id wins
                parsed, found = np.concatenate([parsed, given]), np.where(stands, own[source] + len(parsed), owners)
            values[field.side, field.name] = Values(parsed, found, None)
            continue
        parsed, own, known = facts.source(field, ids)
        own = np.where(rows["drawn"].to_numpy() & (kind == "item"), NOT_GIVEN, own[source])
        found = np.where(own == NOT_GIVEN, known.latest(owners, times), own)
        values[field.side, field.name] = Values(parsed, found, known)
    # The rows of a request that differ on the user side, as in the scroll depth, cannot share it.
    user_side = [values[field.side, field.name].codes for field in schema.per_request]
    key = np.stack([*user_side, rows["request"].to_numpy()])
    order = np.lexsort(key)
    starts = np.flatnonzero(np.append(True, np.append(np.diff(key[:, order]).any(axis=0), True)))[: len(order) + 1]
    for field in schema.fields:
        take = order[starts[:-1]] if field in schema.per_request else order
        unsorted = values[field.side, field.name]
        values[field.side, field.name] = unsorted._replace(codes=unsorted.codes[take])
    counts = _counters(facts, ids, rows, schema)[:, order]
    rows, length = rows[order], schema.history_length
    past, requests = {}, rows[starts[:-1]]
    for event in schema.history_events:
        past[event] = histories(facts.clicks.filter(bool(length), type=event), ids, requests, length)
        requests = requests.drop("history", strict=False)  # a request's own history replaces the first alone
    has_requests = "request" in facts.rows or facts.only_clicks
    return Samples(rows, starts, values, ids["item"], past, schema.heads, counts, "time" in facts.rows, has_requests)


def _requests(given: pl.DataFrame, ids: dict[Kind, pl.Series], now: int) -> pl.DataFrame:
    """The rows in time order, each with the number of its request and the time of the request's first row."""
    names = [pl.col("request")] if "request" in given else []
    names += [pl.concat_str("user", "time", separator=" ")] if "user" in given and "time" in given else []
    rows = given.with_columns(
        **{kind: codes(given[kind], ids[kind]) if kind in given else pl.lit(0, pl.Int64) for kind in ids},
        time=pl.col("time") if "time" in given else pl.lit(now, pl.Int64),
        name=pl.coalesce(*names, pl.col("row").cast(pl.String)),
        drawn=False,
    )
    if "request" in given:
        alone, key = pl.col("request").is_null(), "request"
    else:  # what a user did in one moment has one user side
        alone, key = (pl.col("user") == 0) | ("time" not in given), "time"
    group = ["part", "user", key, *["page"] * ("page" in given)]
    rows = rows.with_columns(
        time=pl.when(alone).then("time").otherwise(pl.col("time").min().over(group)),
        request=pl.when(alone).then("row").otherwise(pl.col("row").min().over(group)),
    ).sort("time", "request", "row")
    return rows.with_columns(pl.col("request").rle_id().cast(pl.Int64), now="now" if "now" in given else "time")


def _with_negatives(rows: pl.DataFrame, timed: bool, count: int) -> pl.DataFrame:
    """`counted` is the item whose counters a row reads.

    A click on an item that could not have been drawn reads those of one of its negatives. Its own would give the label
    away, and the model would learn that whatever nobody has clicked lately is sure to be clicked.
    """
    items, requests = rows["item"].to_numpy(), rows["request"].to_numpy()
    drawn, drawable = negatives.draw(items, requests, count, timed, np.random.default_rng(0))
    others = rows[np.repeat(np.arange(len(rows)), count)].with_columns(item=drawn.ravel(), label=pl.lit(0, pl.Int8))
    others = others.filter(pl.col("item") != 0).with_columns(drawn=True, counted="item")
    others = others.with_columns(pl.selectors.starts_with("label.") * 0)
    return pl.concat([rows.with_columns(counted=np.where(drawable | (drawn[:, 0] == 0), items, drawn[:, 0])), others])


def _counters(facts: Facts, ids: dict[Kind, pl.Series], rows: pl.DataFrame, schema: Schema) -> NDArray[np.float32]:
    if not schema.counters:
        return np.zeros((0, len(rows), 0), np.float32)
    source, times = CounterIds(facts, ids, schema.counter_fields), rows["time"].to_numpy()
    wanted = source.of(rows["counted" if "counted" in rows else "item"].to_numpy(), times)
    return counters.as_of(states_at(source.counts(), wanted, times), rows["now"].to_numpy()[:, None])
