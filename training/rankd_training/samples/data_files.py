"""Reading all the files that a config names, with the events reshaped to one labelled row for each shown item."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from rankd.features.schema import CLICK, IMPRESSION, Field
from rankd.store.records import RecordKind
from rankd_training.config import Config
from rankd_training.io.clicks_only import check_clicks_only
from rankd_training.io.event_tables import (
    EVENTS,
    NO_EVENTS,
    TEST,
    VALIDATION,
    Catalogue,
    EventTable,
    column_names,
    read_catalogue,
    read_labels,
    read_outcomes,
    read_roles,
)
from rankd_training.io.files import Table, concatenate, read_table
from rankd_training.io.log_shapes import explode_shown_lists
from rankd_training.samples.deduplication import deduplicate_clicks, within_frequency_cap
from rankd_training.samples.typed_events import NO_UNATTRIBUTED, LabelledLog, label_impressions


@dataclass(frozen=True)
class DataFiles:
    """The contents of the files under a config's [data]."""

    config: Config
    events: EventTable | None  # the rows of data.events, data.validation and data.test
    history: EventTable | None  # the rows of data.history, which only enter histories
    catalogues: dict[RecordKind, Catalogue]
    unattributed: pl.DataFrame  # as in `LabelledLog`

    def clicks(self, *others: EventTable) -> pl.DataFrame:
        """Return the events that enter histories, from these files and from `others`, deduplicated and in time order.

        The columns are those of `EventTable.clicks`.
        """
        parts = [events.clicks() for events in _distinct_tables(self.history, self.events, *others)]
        parts.append(_as_categorical(self.unattributed.drop_nulls(["user", "item"])).with_columns(exact=True))
        return deduplicate_clicks(pl.concat(parts).sort("time", maintain_order=True))

    def impressions(self, *others: EventTable) -> pl.DataFrame:
        """Return the labelled rows as impressions for their users' histories, in the form of `clicks`."""
        tables = _distinct_tables(self.events, *others) if self.config.data.label else []
        found = pl.concat([NO_EVENTS, *(events.impressions() for events in tables)])
        return deduplicate_clicks(found.sort("time", maintain_order=True))

    def counted_events(self, *others: EventTable) -> pl.DataFrame:
        """Return the events that counters count, from these files and `others`: `item`, `time`, `arrival` and `type`.

        Each row gives one event for each label that it has. If the config names a label, it gives an impression too.
        Where the file does not date a label's event, the event arrives that label's delay after its row.
        """
        config = self.config
        rows = _union_of_rows(_distinct_tables(self.events, *others))
        request = pl.col("request") if "request" in rows.schema else pl.lit(None, pl.Categorical)
        unattributed = _as_categorical(self.unattributed.drop_nulls("item")).with_columns(arrival="time")
        by_type: dict[str, pl.DataFrame] = {}
        if config.data.label:
            by_type[IMPRESSION] = rows.select("user", "item", "time", arrival="time", request=request)
        delays = {"": config.data.delay, **{name: label.delay for name, label in config.labels.items()}}
        for name, delay in delays.items():
            column = f"label.{name}" if name else "label"
            if column not in rows.schema:
                continue
            exact = pl.col(f"at.{name}") if f"at.{name}" in rows.schema else pl.lit(None, pl.Int64)
            time = pl.coalesce(exact, "time")
            arrival = pl.coalesce(exact, pl.col("time") + delay)
            found = rows.filter(pl.col(column) > 0).select("user", "item", time=time, arrival=arrival, request=request)
            by_type[name or CLICK] = pl.concat([found, unattributed.filter(type=name or CLICK).select(found.columns)])
        return pl.concat(
            within_frequency_cap(events).select("item", "time", "arrival", type=pl.lit(type, pl.Categorical))
            for type, events in by_type.items()
        )

    def warnings(self) -> list[str]:
        """Tell the user how many events of each type attribution could not use."""
        return [
            f'{count:,} events of "{kind}" label no row: they repeat one, or no impression lies within their window.'
            for kind, count in self.unattributed["type"].value_counts(sort=True).rows()
        ]

    def paths(self) -> list[Path]:
        """List every file that was read."""
        parts = [part for part in (self.events, self.history, *self.catalogues.values()) if part is not None]
        return [source.path for part in parts for source in part.table.sources]

    def has_column(self, field: Field, events: EventTable | None) -> tuple[bool, bool]:
        """Tell whether a field's values are in its users' or items' file, and whether they are in `events`."""
        catalogue = self.catalogues.get(field.side)  # type: ignore[arg-type]
        in_file = catalogue is not None and field.name in catalogue.table
        # A name on two sides, such as the user's and the item's country, cannot be one column of the events.
        namesake = sum(other.name == field.name for other in self.config.fields) > 1
        return in_file, events is not None and field.name in events.table and not (in_file and namesake)


def read_log(config: Config, *, lenient: bool = False, also: Collection[str] = ()) -> DataFiles:
    """Read and check the config's files. If `lenient`, they may lack an auxiliary label, which the journal supplies.

    `also` names further columns that the caller will read, which are then found in any letter case too.
    """
    data = config.data
    names = column_names(config).union(also)

    def read(pattern: str, kind: Literal["events", "items", "users", "history"]) -> Table:
        return read_table(config.path.parent, pattern, names, data.columns.get(kind, ()), data.encoding)

    patterns = {EVENTS: data.events, VALIDATION: data.validation, TEST: data.test}
    logs = {part: _reshape(config, read(pattern, "events")) for part, pattern in patterns.items() if pattern}
    events = _event_table(config, {part: log.rows for part, log in logs.items()}, lenient) if logs else None
    history = _history_table(config, read(data.history, "history")) if data.history else None
    catalogues: dict[RecordKind, Catalogue] = {}
    if data.users:
        catalogues["user"] = read_catalogue(read(data.users, "users"), data.users_id or data.user_id, data.user_id)
    if data.items:
        catalogues["item"] = read_catalogue(read(data.items, "items"), data.items_id or data.item_id, data.item_id)
    unattributed = pl.concat([NO_UNATTRIBUTED, *(log.unattributed for log in logs.values())])
    return DataFiles(config, events, history, catalogues, unattributed)


def _reshape(config: Config, table: Table) -> LabelledLog:
    """Give a log of any shape one row for each shown item."""
    if len(table) and config.data.event_type:
        return label_impressions(config, table)
    if len(table) and config.data.shown:
        return LabelledLog(explode_shown_lists(config, table))
    return LabelledLog(table)


def _event_table(config: Config, by_part: dict[int, Table], lenient: bool) -> EventTable:
    """Stack the training, validation and test files, and parse their roles."""
    parts = np.array(list(by_part), np.int8).repeat([len(table) for table in by_part.values()])
    table = concatenate(list(by_part.values()))
    check_clicks_only(config, table)
    if not lenient:
        for name, column in config.event_columns().items():
            table.require(column, f"labels.{name}" if name in config.labels else "history.events")
    roles = read_roles(config, table) | read_outcomes(config, table) | {"part": pl.Series(parts)}
    return EventTable(table, pl.DataFrame(roles))


def _history_table(config: Config, table: Table) -> EventTable | None:
    """Parse the history file, in which a row is a click unless its label says otherwise."""
    data = config.data
    for name in (data.user_id, data.item_id, data.timestamp):
        table.require(name, "a history")
    roles = read_roles(config, table) | {"label": pl.ones(len(table), pl.Int8, eager=True)}
    return EventTable(table, pl.DataFrame(roles | read_labels(config, table, blank=1))) if len(table) else None


def _distinct_tables(*tables: EventTable | None) -> list[EventTable]:
    """Drop None, and any table that is given a second time."""
    return list({id(events): events for events in tables if events is not None}.values())


def _union_of_rows(tables: list[EventTable]) -> pl.DataFrame:
    """Stack the tables' roles. A row is left out if an earlier table has its user, item and time."""
    rows = pl.DataFrame(schema={"user": pl.Categorical, "item": pl.Categorical, "time": pl.Int64, "label": pl.Int8})
    for events in tables:
        if all(role in events for role in ("item", "time", "label")):
            new = pl.concat([rows.clear(), events.roles], how="diagonal")
            if len(rows):
                new = new.join(rows, ["user", "item", "time"], "anti", nulls_equal=True)
            rows = pl.concat([rows, new], how="diagonal")
    return rows


def _as_categorical(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.selectors.string().cast(pl.Categorical))
