"""The `SampleSource` of a config's files."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.errors import RankdError
from rankd.features.ids import MISSING_ID
from rankd.features.parsing import parse
from rankd.features.schema import IMPRESSION, Field
from rankd.store.records import RecordKind
from rankd_training.config import Config
from rankd_training.io.columns import Index, codes, parse_feature
from rankd_training.io.event_tables import EventTable
from rankd_training.io.files import Table
from rankd_training.samples.data_files import DataFiles
from rankd_training.samples.point_in_time import ALWAYS, Timeline, Times
from rankd_training.samples.source import NOT_GIVEN, FieldSource, SampleSource, kind_of

_NO_WRITES = np.zeros(0, np.intp), np.zeros(0, np.int64), np.zeros(0, np.intp)


class FileSource(SampleSource):
    """Gives the rows of `events`, by default the log's own, with the features, clicks and counts in the log's files.

    If `lenient`, a feature that no file has is missing in every row. Otherwise it is an error.
    """

    def __init__(self, log: DataFiles, events: EventTable | None = None, *, lenient: bool = False) -> None:
        events = events or log.events
        assert events is not None
        self._log = log
        self._events = events
        self._lenient = lenient
        self._owners_cache: dict[RecordKind, tuple[pl.Series, Index]] = {}
        self.only_clicks = not log.config.data.label and events is log.events
        if self.only_clicks and "item" not in events:
            raise RankdError(f"{events.table.sources[0].path} has no item id to draw negatives from; set data.label.")
        self.clicks = log.clicks(events).with_columns(arrival=_arrival(log.config))
        self.rows = _with_open_windows_masked(log.config, events.roles)
        self.counted_events = log.counted_events(events)

    def history_entries(self, event_type: str) -> pl.DataFrame:
        """Impressions are as many as the rows, so they are made only for a model that reads them."""
        if event_type == IMPRESSION:
            return self._log.impressions(self._events).with_columns(arrival="time")
        return super().history_entries(event_type)

    def counted_since(self, name: str) -> int:
        """Files are counted from their first event."""
        return ALWAYS

    def read_field(self, field: Field, ids: dict[RecordKind, pl.Series]) -> FieldSource:
        """Read a field from the users' or the items' file, and from the event rows.

        A value in an event row is that row's inline value. For a user or an item field it also counts as a write to
        the feature store, so that later rows see it.
        """
        log, events = self._log, self._events
        kind = kind_of(field)
        is_stored = field.side == kind
        in_file, in_events = log.has_column(field, events)
        event_tables = [events] if in_events else []
        if is_stored and log.events is not None and log.events is not events and log.has_column(field, log.events)[1]:
            event_tables.insert(0, log.events)  # another file is being scored, and the log may know its users and items
        values = _ValueDictionary(field)
        writes: list[tuple[Index, Times, Index]] = [_NO_WRITES]
        if in_file:
            file = log.catalogues[kind]
            events.table.require(getattr(log.config.data, f"{kind}_id"), f"data.{kind}s")
            since = np.full(len(file.keys), ALWAYS)
            if file.updated_at is not None:  # a request in the very moment of an update sees it
                since = file.updated_at.fill_null(ALWAYS).to_numpy() - 1
            writes.append((self._catalogue_owners(kind, ids[kind]), since, values.add(file.table)))
        elif not event_tables and not self._lenient:
            table = log.catalogues[kind].table if is_stored and kind in log.catalogues else events.table
            table.require(field.name, f"features.{field.side}")
        inline = None
        for part in event_tables:
            if not in_file and not self._lenient:
                part.table.require(field.name, f"features.{field.side}")
            found = values.add(part.table)
            if part is events:
                inline = np.where(found, found, NOT_GIVEN)
            if is_stored and kind in part and (part is log.events or "time" in part):
                owners = codes(part.roles[kind], ids[kind])
                since = part.roles["time"].to_numpy() if "time" in part else np.full(len(owners), ALWAYS)
                keep: NDArray[np.bool_] = (found != 0) & (owners != 0)
                writes.append((owners[keep], since[keep], found[keep]))
        stored = Timeline(*map(np.concatenate, zip(*writes, strict=True)))
        return FieldSource(values.parsed(), inline, stored)

    def _catalogue_owners(self, kind: RecordKind, ids: pl.Series) -> Index:
        """Return the position in `ids` of each row of the users' or the items' file. Every field asks for these."""
        cached = self._owners_cache.get(kind)
        if cached is None or cached[0] is not ids:
            cached = self._owners_cache[kind] = ids, codes(self._log.catalogues[kind].keys, ids)
        return cached[1]


class _ValueDictionary:
    """Collects one field's parsed values from several tables under one numbering, in which 0 is the missing value."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._parts: list[NDArray[Any]] = [parse(field, [None])]

    def add(self, table: Table) -> Index:
        """Parse the field's column in a table, and return each row's code."""
        column = parse_feature(table, self._field)
        offset = sum(map(len, self._parts))
        self._parts.append(column.values)
        if self._field.type == "vector" and column.present.any():  # every other file must have the same length
            self._field = self._field.model_copy(update={"size": column.values.shape[1]})
        new_codes: Index = np.arange(offset, offset + len(column.values), dtype=np.int32)
        new_codes[~column.is_value] = 0
        return new_codes[column.codes]

    def parsed(self) -> NDArray[Any]:
        """Return the value of each code, padded with missing entries to the width of the widest."""
        width = max(part.shape[1] for part in self._parts)
        blank = MISSING_ID if self._parts[0].dtype == np.uint64 else np.nan
        padded = [np.pad(part, ((0, 0), (0, width - part.shape[1])), constant_values=blank) for part in self._parts]
        return np.concatenate(padded)


def _arrival(config: Config) -> pl.Expr:
    """Tell when each click enters its user's history. One that only has its row's time waits for its label's delay."""
    delay: int | pl.Expr = config.data.delay
    if delays := {name: label.delay for name, label in config.labels.items()}:
        delay = pl.col("type").cast(pl.String).replace_strict(delays, default=config.data.delay, return_dtype=pl.Int64)
    return pl.col("time") + pl.when("exact").then(0).otherwise(delay)


def _with_open_windows_masked(config: Config, rows: pl.DataFrame) -> pl.DataFrame:
    """Make a label with a long window unknown in the rows whose window was still open when the file ended.

    The file has only the early positives of those rows, so their labels would be too low.
    """
    for names in config.late_windows().values():
        for name in names:
            if "time" in rows and f"label.{name}" in rows:
                closed = pl.col("time") + config.windows[name] <= pl.max("time")
                rows = rows.with_columns(pl.when(closed).then(f"label.{name}"))
    return rows
