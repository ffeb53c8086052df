"""The facts of a config's files."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.errors import RankdError
from rankd.features.parsing import parse
from rankd.features.schema import Field
from rankd.store.records import Kind
from rankd_training.io.columns import Index, codes, feature
from rankd_training.io.data_files import DataFiles, EventTable
from rankd_training.io.files import Table
from rankd_training.samples.point_in_time import ALWAYS, Timeline, Times
from rankd_training.samples.source import NOT_GIVEN, FieldSource, SampleSource, kind_of, stacked


class FileSource(SampleSource):
    """The rows are those of `events`, by default the log's own. If `lenient`, a column that no file has is missing."""

    def __init__(self, log: DataFiles, events: EventTable | None = None, *, lenient: bool = False) -> None:
        events = events or log.events
        assert events is not None
        self._log, self._events, self._lenient = log, events, lenient
        data, self._asked = log.config.data, dict[Kind, tuple[pl.Series, Index]]()
        self.rows, self.only_clicks = events.roles, not data.label and events is log.events
        if self.only_clicks and "item" not in events:
            raise RankdError(f"{events.table.sources[0].path} has no item id to draw negatives from; set data.label.")
        delays = {name: label.delay for name, label in log.config.labels.items()}
        delay = (
            pl.col("type").cast(pl.String).replace_strict(delays, default=data.delay, return_dtype=pl.Int64)
            if delays
            else data.delay
        )
        self.clicks = log.clicks(events).with_columns(
            arrival=pl.col("time") + pl.when("exact").then(0).otherwise(delay)
        )
        for name in (name for late in log.config.late_windows().values() for name in late):
            if "time" in events and (column := f"label.{name}") in events:
                # The file was made before these rows' windows closed: its ones are only the early ones.
                closed = pl.col("time") + log.config.windows[name] <= pl.max("time")
                self.rows = self.rows.with_columns(pl.when(closed).then(column))
        self.tallies = log.tallies(events)

    def counted_since(self, name: str) -> int:
        return ALWAYS

    def _owners(self, kind: Kind, ids: pl.Series) -> Index:
        """Of the rows of the users' or the items' file. Every field asks for them."""
        if self._asked.get(kind, (None,))[0] is not ids:
            self._asked[kind] = ids, codes(self._log.catalogues[kind].keys, ids)
        return self._asked[kind][1]

    def source(self, field: Field, ids: dict[Kind, pl.Series]) -> FieldSource:
        log, events = self._log, self._events
        kind = kind_of(field)
        in_file, in_events = log.has_column(field, events)
        stored = field.side == kind
        logged = log.events if stored and log.events is not events and log.has_column(field, log.events)[1] else None
        parts: list[NDArray[Any]] = [parse(field, [None])]
        entries: list[tuple[Index, Times, Index]] = [
            (np.zeros(0, np.intp), np.zeros(0, np.int64), np.zeros(0, np.intp))
        ]

        def add(table: Table) -> Index:
            nonlocal field
            column, offset = feature(table, field), sum(map(len, parts))
            parts.append(column.values)
            if field.type == "vector" and column.present.any():  # every other file must have the same length
                field = field.model_copy(update={"size": column.values.shape[1]})
            return ((np.arange(len(column.values), dtype=np.int32) + offset) * column.is_value)[column.codes]

        if in_file:
            file = log.catalogues[kind]
            events.table.require(getattr(log.config.data, f"{kind}_id"), f"data.{kind}s")
            since = np.full(len(file.keys), ALWAYS)
            if file.updated_at is not None:  # a request in the very moment of an update sees it
                since = file.updated_at.fill_null(ALWAYS).to_numpy() - 1
            entries.append((self._owners(kind, ids[kind]), since, add(file.table)))
        elif not in_events and not logged and not self._lenient:
            table = log.catalogues[kind].table if stored and kind in log.catalogues else events.table
            table.require(field.name, f"features.{field.side}")
        own = None
        for part in ([logged] if logged else []) + ([events] if in_events else []):
            if not in_file and not self._lenient:
                part.table.require(field.name, f"features.{field.side}")
            found = add(part.table)
            own = np.where(found, found, NOT_GIVEN) if part is events else own
            if stored and kind in part and (part is log.events or "time" in part):
                owners = codes(part.roles[kind], ids[kind])
                since = part.roles["time"].to_numpy() if "time" in part else np.full(len(owners), ALWAYS)
                keep = (found != 0) & (owners != 0)
                entries.append((owners[keep], since[keep], found[keep]))
        known = Timeline(*map(np.concatenate, zip(*entries, strict=True)))
        return FieldSource(stacked(parts), own, known)
