"""The files that a config names, with their ids, times and labels read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from rankd.clock import DAY
from rankd.errors import RankdError
from rankd.features.schema import CLICK, Field
from rankd.store.event_types import IMPRESSION
from rankd.store.records import Kind
from rankd.store.repeats import MOST_COUNTED
from rankd_training.config import Config
from rankd_training.io import columns
from rankd_training.io.clicks_only import check_clicks_only
from rankd_training.io.columns import Index
from rankd_training.io.files import Table, concatenate, read_table
from rankd_training.io.log_shapes import NONE_LOOSE, WHEN, as_rows

UPDATED_AT = "updated_at"
EVENTS, VALIDATION, TEST = range(3)
_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class EventTable:
    table: Table
    roles: pl.DataFrame  # row, part, and those that apply of: user, item, time, request, position, weight,
    # label (a click), amount (the main label, if it is a regression) and label.<name> for each further one;
    # at.<name>: when that label's event came, and at. for the click

    def __contains__(self, role: str) -> bool:
        return role in self.roles.schema

    def clicks(self) -> pl.DataFrame:
        """user, item, time, request, type: the clicks, and the events that the other label columns tell of.

        An entry is `exact` if its time is its own, not its row's.
        """
        found = [pl.DataFrame(schema=dict.fromkeys(_CLICKS, pl.Categorical) | {"time": pl.Int64, "exact": pl.Boolean})]
        if all(role in self for role in ("user", "item", "time")):
            request = pl.col("request") if "request" in self else _NO_TEXT
            for column in self.roles.select(pl.selectors.starts_with("label")).columns:
                rows = self.roles.filter(pl.col(column) > 0).drop_nulls(["user", "item"])
                known = f"at.{column[6:]}" in self
                rows = rows.with_columns(time=f"at.{column[6:]}" if known else "time", exact=known, request=request)
                found.append(rows.with_columns(type=pl.lit(column[6:] or CLICK)).select(_CLICKS).cast(found[0].schema))
        return pl.concat(found)


_CLICKS = "user", "item", "time", "request", "type", "exact"
_NO_TEXT = pl.lit(None, pl.String)


@dataclass(frozen=True)
class Catalogue:
    """The users' or the items' file. With an `updated_at` column, an id may have several versions."""

    table: Table
    keys: pl.Series
    updated_at: pl.Series | None


@dataclass(frozen=True)
class DataFiles:
    config: Config
    events: EventTable | None
    past: EventTable | None
    catalogues: dict[Kind, Catalogue]
    loose: pl.DataFrame  # as in `Shaped`

    def clicks(self, *others: EventTable) -> pl.DataFrame:
        """Every click once: by its request if it has one, else by its time."""
        parts = [events.clicks() for events in _each_once(self.past, self.events, *others)]
        parts.append(_categories(self.loose.drop_nulls(["user", "item"])).with_columns(exact=True))
        bare, clicks = pl.col("request").is_null(), pl.concat(parts).sort("time", maintain_order=True)
        identity = pl.struct("user", "item", "request", "type", pl.when(bare).then("time"))
        kept = identity.is_first_distinct() & (~bare | bare.all().over("user", "item", "time", "type"))
        suspects, keep = _of_repeated_pairs(clicks), np.ones(len(clicks), bool)  # only these can be repeats
        keep[suspects] = clicks[suspects].select(kept).to_series()
        return clicks if keep.all() else clicks.filter(keep)

    def tallies(self, *others: EventTable) -> pl.DataFrame:
        """item, time, arrival, type. With a label, a row is an impression, and an event for each label that it has."""
        config = self.config
        rows = pl.DataFrame(schema={"user": pl.Categorical, "item": pl.Categorical, "time": pl.Int64, "label": pl.Int8})
        for events in _each_once(self.events, *others):
            if all(role in events for role in ("item", "time", "label")):
                new = pl.concat([rows.clear(), events.roles], how="diagonal")
                new = new.join(rows, ["user", "item", "time"], "anti", nulls_equal=True) if len(rows) else new
                rows = pl.concat([rows, new], how="diagonal")
        request = pl.col("request") if "request" in rows.schema else pl.lit(None, pl.Categorical)
        loose = _categories(self.loose.drop_nulls("item")).with_columns(arrival="time")
        found = {IMPRESSION: rows.select("user", "item", "time", arrival="time", request=request)}
        found = found if config.data.label else {}
        for name, delay in {"": config.data.delay, **{name: x.delay for name, x in config.labels.items()}}.items():
            if (column := f"label.{name}" if name else "label") in rows.schema:
                exact = pl.col(f"at.{name}") if f"at.{name}" in rows.schema else pl.lit(None, pl.Int64)
                time, arrival = (pl.coalesce(exact, pl.col("time") + wait) for wait in (0, delay))
                own = rows.filter(pl.col(column) > 0).select(
                    "user", "item", time=time, arrival=arrival, request=request
                )
                found[name or CLICK] = pl.concat([own, loose.filter(type=name or CLICK).select(own.columns)])
        return pl.concat(
            _within_cap(own).select("item", "time", "arrival", type=pl.lit(type, pl.Categorical))
            for type, own in found.items()
        )

    def warnings(self) -> list[str]:
        return [
            f'{count:,} events of "{kind}" label no row: they repeat one, or no impression lies within their window.'
            for kind, count in self.loose["type"].value_counts(sort=True).rows()
        ]

    def paths(self) -> list[Path]:
        parts = [part for part in (self.events, self.past, *self.catalogues.values()) if part is not None]
        return [source.path for part in parts for source in part.table.sources]

    def has_column(self, field: Field, events: EventTable | None) -> tuple[bool, bool]:
        """Whether a field's values are in its side's file, and whether in the event rows."""
        catalogue = self.catalogues.get(field.side)  # type: ignore[arg-type]
        in_file = catalogue is not None and field.name in catalogue.table
        # A name on two sides, such as the user's and the item's country, cannot be one column of the events.
        namesake = sum(other.name == field.name for other in self.config.fields) > 1
        return in_file, events is not None and field.name in events.table and not (in_file and namesake)


def _each_once(*given: EventTable | None) -> list[EventTable]:
    return list({id(events): events for events in given if events is not None}.values())


def _of_repeated_pairs(clicks: pl.DataFrame) -> Index:
    """The rows whose user and item are another row's too."""
    users, items = (clicks[kind].to_physical().to_numpy() for kind in ("user", "item"))
    order = np.argsort(pairs := users.astype(np.int64) << 32 | items)
    same = np.diff(pairs[order], prepend=-1, append=-1) == 0
    return np.asarray(np.sort(order[same[1:] | same[:-1]]), np.intp)


def _within_cap(events: pl.DataFrame) -> pl.DataFrame:
    """The events of one type that the frequency cap lets count, as `FrequencyCap` decides online."""
    anonymous = pl.col("user").is_null()
    group = pl.struct("user", "item", pl.when(anonymous).then("request"), day=pl.col("time") // DAY)
    # Counting by a hash finds the few suspects in far less memory than grouping every event would take.
    size = 2 * len(events) + 1
    slot = (group.hash() % size).cast(pl.UInt32)
    slots = [part.select(slot).to_series().to_numpy() for part in events.iter_slices(_AT_ONCE)]
    counts = np.zeros(size, np.uint32)
    for part in slots:
        np.add.at(counts, part, np.uint32(1))
    suspects = np.flatnonzero(np.concatenate([np.zeros(0, bool), *(counts[part] > MOST_COUNTED for part in slots)]))
    own = events[suspects].with_columns(place=suspects).filter(~anonymous | pl.col("request").is_not_null())
    over = own.sort("time", maintain_order=True).filter(pl.int_range(pl.len()).over(group) >= MOST_COUNTED)
    keep = np.ones(len(events), bool)
    keep[over["place"].to_numpy()] = False
    return events.filter(keep) if len(over) else events


def _categories(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.selectors.string().cast(pl.Categorical))


def column_names(config: Config) -> set[str]:
    data = config.data
    roles = data.user_id, data.item_id, data.timestamp, data.request_id, data.label, data.position, data.weight
    shapes = data.shown, data.clicked, data.event_type, data.users_id, data.items_id
    names = *roles, *shapes, UPDATED_AT, *config.event_columns().values(), *(field.name for field in config.fields)
    return {name for name in names if name}


def read_log(config: Config, *, lenient: bool = False) -> DataFiles:
    """If `lenient`, a further label that the files lack is left to the journal."""
    data, names = config.data, column_names(config)

    def read(pattern: str, kind: Literal["events", "items", "users", "history"]) -> Table:
        return read_table(config.path.parent, pattern, names, data.columns.get(kind, ()), data.encoding)

    events = past = None
    files = {EVENTS: data.events, VALIDATION: data.validation, TEST: data.test}
    shaped = {part: as_rows(config, read(pattern, "events")) for part, pattern in files.items() if pattern}
    if tables := {part: found.rows for part, found in shaped.items()}:
        parts = np.repeat(np.array(list(tables), np.int8), [len(table) for table in tables.values()])
        table = concatenate(list(tables.values()))
        check_clicks_only(config, table)
        for name, column in () if lenient else config.event_columns().items():
            table.require(column, f"labels.{name}" if name in config.labels else "history.events")
        roles = read_roles(config, table) | _outcomes(config, table) | {"part": pl.Series(parts)}
        events = EventTable(table, pl.DataFrame(roles))
    if data.history:
        table = read(data.history, "history")
        for name in (data.user_id, data.item_id, data.timestamp):
            table.require(name, "a history")
        roles = read_roles(config, table) | {"label": pl.ones(len(table), pl.Int8, eager=True)}
        past = EventTable(table, pl.DataFrame(roles | read_labels(config, table, blank=1))) if len(table) else None
    catalogues: dict[Kind, Catalogue] = {}
    if data.users:
        catalogues["user"] = _catalogue(read(data.users, "users"), data.users_id or data.user_id, data.user_id)
    if data.items:
        catalogues["item"] = _catalogue(read(data.items, "items"), data.items_id or data.item_id, data.item_id)
    return DataFiles(
        config, events, past, catalogues, pl.concat([NONE_LOOSE, *(found.loose for found in shaped.values())])
    )


def read_roles(config: Config, table: Table) -> dict[str, pl.Series]:
    """Each row's number, and its user, item, request and time where the table has them."""
    data, roles = config.data, {"row": pl.int_range(len(table), dtype=pl.Int32, eager=True)}
    for role, setting in {"user": "user_id", "item": "item_id", "request": "request_id", "time": "timestamp"}.items():
        if (name := getattr(data, setting)) in table:
            table.require(name, f"data.{setting}")
            is_time = role == "time"
            roles[role] = (
                columns.times(table, name, hours=True) if is_time else columns.keys(table, name, pl.Categorical)
            )
            if role in ("item", "time"):
                columns.refuse(table, name, roles[role].is_null(), f"every row needs its {role}")
    return roles


def read_labels(config: Config, table: Table, blank: int | None = None) -> dict[str, pl.Series]:
    """Those that the table has. An empty further label is not known; an empty main one is `blank`, or an error."""
    found, main = {}, config.data.label
    if main and main in table and config.heads[0].regression:
        found["amount"] = amount = columns.numbers(table, main).fill_null(pl.Series([blank], dtype=pl.Float64))
        columns.refuse(table, main, amount.is_null(), "every row needs its label")
        found["label"] = (amount > 0).cast(pl.Int8)
    elif main and main in table and (threshold := config.data.threshold) is not None and not config.data.event_type:
        found["label"] = (
            (columns.numbers(table, main) >= threshold).cast(pl.Int8).fill_null(pl.Series([blank], dtype=pl.Int8))
        )
        columns.refuse(table, main, found["label"].is_null(), "every row needs its label")
    elif main and main in table:
        found["label"] = columns.labels(table, main, blank)
    for name, column in config.event_columns().items():
        if column in table and name in config.labels and config.labels[name].type == "regression":
            found[f"label.{name}"] = columns.numbers(table, column)
        elif column in table:
            found[f"label.{name}"] = columns.labels(table, column, blank=-1).cast(pl.Float64).replace(-1, None)
    times = {f"at.{name}": WHEN + column for name, column in {"": main, **config.event_columns()}.items() if column}
    return found | {role: table.frame[column] for role, column in times.items() if column in table}


def _outcomes(config: Config, table: Table) -> dict[str, pl.Series]:
    data = config.data
    if not len(table):
        raise RankdError(f"{table.sources[0].path} has no rows.")
    for setting in ("user_id", "item_id", "request_id", "timestamp", "label", "position", "weight"):
        if setting in data.model_fields_set:
            table.require(getattr(data, setting), f"data.{setting}")
    found = {"label": pl.ones(len(table), pl.Int8, eager=True)} | read_labels(config, table)
    for role, name in (("position", data.position), ("weight", data.weight)):
        if name:
            found[role] = columns.numbers(table, name)
            columns.refuse(table, name, (found[role] < 0).fill_null(role == "weight"), f"a {role} is 0 or more")
    return found


def _catalogue(table: Table, own_key: str, key: str) -> Catalogue:
    ids = table.require(own_key, "joining it to the events")
    table = Table(table.frame.drop(own_key, strict=False), table.sources).with_columns(ids.alias(key))
    keys = columns.keys(table, key)
    columns.refuse(table, key, keys.is_null(), "every row needs its id")
    updated_at = columns.times(table, UPDATED_AT) if UPDATED_AT in table else None
    version = pl.DataFrame({"key": keys, "at": updated_at}).to_struct()
    if keys.n_unique() < len(keys):
        repeated = table.frame.with_columns(keys).to_struct().is_first_distinct() & ~version.is_first_distinct()
        problem = f"an earlier row has this id and other values; keep one, or add {UPDATED_AT}"
        columns.refuse(table, key, repeated, problem)
    return Catalogue(table, keys, updated_at)
