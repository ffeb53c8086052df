"""Event rows as samples: grouped by request, each holding only what was known before it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.errors import RankdError
from rankd.features.ids import MISSING_ID
from rankd.features.parsing import parse
from rankd.features.schema import Field, Schema
from rankd.store.history import ITEM_END
from rankd.store.records import Kind
from rankd_training.data import negatives
from rankd_training.data.columns import Index, feature
from rankd_training.data.files import Table
from rankd_training.data.log import Events, Log
from rankd_training.data.timeline import ALWAYS, Timeline, Times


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

    rows: pl.DataFrame  # the events' roles, with user, item and request as numbers; and `drawn`
    starts: Index  # each group's first row, and then the number of rows
    values: dict[tuple[str, str], Values]  # by side and name
    item_ids: pl.Series
    clicks: Timeline  # each user's clicked items, by when the click arrived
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
    def users(self) -> Index:
        return np.asarray(self.column("user")[self.starts[:-1]], np.intp)

    @cached_property
    def times(self) -> Times:
        return np.asarray(self.column("time")[self.starts[:-1]], np.int64)

    def codes(self, field: Field, groups: Index) -> Index:
        """Of each row of the groups."""
        per_group = field.side in ("user", "context")
        return self.of(field).codes[np.repeat(groups, self.sizes[groups]) if per_group else self.rows_of(groups)]

    def rows_of(self, groups: Index) -> Index:
        sizes = self.sizes[groups]
        return np.asarray(np.repeat(self.starts[groups] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum()))


def build_samples(log: Log, events: Events, schema: Schema, *, seed: int | None, now: int) -> Samples:
    """With a seed, a log without labels gets drawn negatives. Rows without a time take place `now`."""
    clicks = log.clicks(events)
    ids: dict[Kind, pl.Series] = {kind: _all_ids(kind, log, events, clicks) for kind in ("user", "item")}
    rows = _requests(events, ids, now)
    if seed is not None and not log.config.data.label:
        rows = _with_negatives(rows, events, log.config.negatives.count, seed)
    source, times = rows["row"].to_numpy(), rows["time"].to_numpy()
    values: dict[tuple[str, str], Values] = {}
    for field in schema.fields:
        kind: Kind = "user" if field in schema.per_request else "item"
        owners = rows[kind].to_numpy()
        if field.name == (schema.user_id if kind == "user" else schema.item_id):
            events.table.require(field.name, f"features.{field.side}")
            values[field.side, field.name] = Values(parse(field, ids[kind].to_list()), owners, None)
            continue
        parsed, own, known = _sources(log, events, field, kind, ids[kind])
        codes = np.where(rows["drawn"].to_numpy() & (kind == "item"), 0, own[source])
        values[field.side, field.name] = Values(parsed, np.where(codes, codes, known.latest(owners, times)), known)
    # The rows of a request that differ on the user side, as in the scroll depth, cannot share it.
    user_side = [values[field.side, field.name].codes for field in schema.per_request]
    key = np.stack([*user_side, rows["request"].to_numpy()])
    order = np.lexsort(key)
    starts = np.flatnonzero(np.append(True, np.append(np.diff(key[:, order]).any(axis=0), True)))
    for field in schema.fields:
        found = values[field.side, field.name]
        take = order[starts[:-1]] if field in schema.per_request else order
        values[field.side, field.name] = found._replace(codes=found.codes[take])
    clicks = clicks.sort("time", pl.col("item") + ITEM_END)  # as the stores order them
    arrivals = clicks["time"].to_numpy() + log.config.data.delay
    timeline = Timeline(_codes(clicks["user"], ids["user"]), arrivals, _codes(clicks["item"], ids["item"]))
    has_requests = "request" in events or bool(rows["drawn"].any())
    return Samples(rows[order], starts, values, ids["item"], timeline, "time" in events, has_requests)


def _all_ids(kind: Kind, log: Log, events: Events, clicks: pl.DataFrame) -> pl.Series:
    """Null, and then every id. An id's number is its position."""
    found = [pl.Series([None], dtype=pl.String), clicks[kind]]
    found += [part.roles[kind] for part in (events, log.events) if part is not None and kind in part]
    found += [log.catalogues[kind].keys] if kind in log.catalogues else []
    return pl.concat(found).unique(maintain_order=True)


def _codes(keys: pl.Series, ids: pl.Series) -> Index:
    joined = keys.to_frame("id").join(ids.to_frame("id").with_row_index("code"), "id", "left", maintain_order="left")
    return joined["code"].fill_null(0).to_numpy().astype(np.intp)


def _requests(events: Events, ids: dict[Kind, pl.Series], now: int) -> pl.DataFrame:
    """The rows in time order, each with the number of its request and the time of the request's first row."""
    rows = events.roles.with_columns(
        **{kind: _codes(events.roles[kind], ids[kind]) if kind in events else pl.lit(0, pl.Int64) for kind in ids},
        time=pl.col("time") if "time" in events else pl.lit(now, pl.Int64),
        drawn=False,
    )
    if "request" in events:
        alone, key = pl.col("request").is_null(), "request"
    else:  # what a user did in one moment has one user side
        alone, key = (pl.col("user") == 0) | ("time" not in events), "time"
    group = ["part", "user", key]
    rows = rows.with_columns(
        time=pl.when(alone).then("time").otherwise(pl.col("time").min().over(group)),
        request=pl.when(alone).then("row").otherwise(pl.col("row").min().over(group)),
    ).sort("time", "request", "row")
    return rows.with_columns(pl.col("request").rle_id().cast(pl.Int64))


def _with_negatives(rows: pl.DataFrame, events: Events, count: int, seed: int) -> pl.DataFrame:
    if "item" not in events:
        raise RankdError(f"{events.table.sources[0].path} has no item id to draw negatives from; set data.label.")
    items, requests = rows["item"].to_numpy(), rows["request"].to_numpy()
    drawn = negatives.draw(items, requests, count, "time" in events, np.random.default_rng(seed)).ravel()
    others = rows[np.repeat(np.arange(len(rows)), count)].with_columns(item=drawn, label=pl.lit(0, pl.Int8), drawn=True)
    return pl.concat([rows, others.filter(pl.col("item") != 0)])


def _sources(
    log: Log, events: Events, field: Field, kind: Kind, ids: pl.Series
) -> tuple[NDArray[Any], Index, Timeline]:
    """A field's distinct values; each event row's own; and those of each user or item from the time they are known."""
    in_file, in_events = log.has_column(field, events)
    logged = log.events if log.events is not events and log.has_column(field, log.events)[1] else None
    stored = field.side == kind
    parts: list[NDArray[Any]] = []
    entries = [(np.zeros(0, np.intp), np.zeros(0, np.int64), np.zeros(0, np.intp))]

    def add(table: Table) -> Index:
        nonlocal field
        column, offset = feature(table, field), sum(map(len, parts))
        parts.append(column.values)
        if field.type == "vector" and column.present.any():  # every other file must have the same length
            field = field.model_copy(update={"size": column.values.shape[1]})
        return np.where(column.present, column.codes + offset, 0)

    if in_file:
        file = log.catalogues[kind]
        events.table.require(log.config.data.user_id if kind == "user" else log.config.data.item_id, f"data.{kind}s")
        since = np.full(len(file.keys), ALWAYS)
        if file.updated_at is not None:  # a request in the very moment of an update sees it
            since = file.updated_at.fill_null(ALWAYS).to_numpy() - 1
        entries.append((_codes(file.keys, ids), since, add(file.table)))
    elif not in_events and not (logged and stored):
        table = log.catalogues[kind].table if stored and kind in log.catalogues else events.table
        table.require(field.name, f"features.{field.side}")
    own = np.zeros(len(events.table), np.intp)
    for part in ([logged] if logged and stored else []) + ([events] if in_events else []):
        if not in_file:
            part.table.require(field.name, f"features.{field.side}")
        codes = add(part.table)
        own = codes if part is events else own
        if stored and kind in part and (part is log.events or "time" in part):
            owners = _codes(part.roles[kind], ids)
            since = part.roles["time"].to_numpy() if "time" in part else np.full(len(owners), ALWAYS)
            keep = (codes != 0) & (owners != 0)
            entries.append((owners[keep], since[keep], codes[keep]))
    return _stack(parts), own, Timeline(*map(np.concatenate, zip(*entries, strict=True)))


def _stack(parts: list[NDArray[Any]]) -> NDArray[Any]:
    width, blank = max(part.shape[1] for part in parts), MISSING_ID if parts[0].dtype == np.uint64 else np.nan
    return np.concatenate([np.pad(p, ((0, 0), (0, width - p.shape[1])), constant_values=blank) for p in parts])
