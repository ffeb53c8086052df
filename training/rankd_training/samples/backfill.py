"""The backfill: the data files' users, items, histories and counters, in the form that the feature store takes.

`rankd load` writes what this module prepares.
"""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.errors import RankdError
from rankd.features.counters import Ids
from rankd.features.schema import IMPRESSION
from rankd.store.feature_store import BATCH
from rankd.store.history import IMPRESSION_TTL, ITEM_END, HistoryEntry, history_entry
from rankd.store.records import MAX_DEPTH, MAX_FEATURES, MAX_RECORD_BYTES, RecordKind, exceeded_limit
from rankd_training.config import Config
from rankd_training.io import columns
from rankd_training.io.event_tables import NO_EVENTS, UPDATED_AT
from rankd_training.io.files import Table, with_common_types
from rankd_training.samples.counters import BatchCounters, ItemCounter
from rankd_training.samples.data_files import DataFiles
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.histories import HISTORY_LIMIT
from rankd_training.samples.point_in_time import ALWAYS
from rankd_training.samples.source import NO_COUNTS, CounterUpdates

EventFilter = Callable[[Ids, NDArray[np.float64]], NDArray[np.bool_]]  # picks events by their counters' ids and times

_FEATURE = "."  # It starts the name of a feature's column, so that a feature may be called `key` or `at`.
_JSON_BYTES_PER_BYTE = 6  # the most that JSON takes for one byte of text, as in \u0001


class FileRecords(NamedTuple):
    """The records that the files give to some users or some items.

    `rows` has `key`, `at` and `dated`, and then the latest value of each feature, under its name with a dot in front.
    `at` is the row's `updated_at` if it is `dated`, and otherwise the time at which its file was last changed.
    """

    rows: pl.DataFrame
    columns: frozenset[str] = frozenset()  # the features that an empty cell removes from a stored record


def current_records(data: DataFiles, kind: RecordKind, now: int) -> list[FileRecords]:
    """Return the latest record of each user or item: those in their own file, and those that only the events mention.

    All columns of the users' or the items' file are kept, so that a later schema needs no reload.
    """
    id_name = data.config.data.user_id if kind == "user" else data.config.data.item_id
    fields = [field for field in data.config.fields if field.side == kind and field.name != id_name]
    parts = []

    def add(table: Table, keys: pl.Series, since: pl.Series | int, at: pl.Series | None, names: list[str]) -> None:
        """Add a table's rows to `parts`. `since` orders the versions of a record, and `at` is their `updated_at`."""
        values = {name: columns.json_values(table.frame[name]) for name in names}
        for field in fields:
            if field.name in values:
                present = pl.Series(
                    columns.parse_feature(table, field).present
                )  # It refuses what serving could not read.
                values[field.name] = pl.select(pl.when(present).then(columns.feature_values(table, field))).to_series()
        changed = min(now, max(source.path.stat().st_mtime_ns for source in table.sources) // 1_000_000)
        frame = pl.DataFrame({"key": keys.cast(pl.String)}).with_columns(
            since=since,
            at=pl.lit(at, pl.Int64).fill_null(changed).clip(0, now),
            dated=(pl.lit(at, pl.Int64) <= now).fill_null(False),
        )
        parts.append(frame.with_columns(column.alias(_FEATURE + name) for name, column in values.items()))

    if file := data.catalogues.get(kind):
        names = [name for name in file.table.frame.columns if name and name not in (id_name, UPDATED_AT)]
        since = ALWAYS if file.updated_at is None else file.updated_at.fill_null(ALWAYS) - 1
        add(file.table, file.keys, since, file.updated_at, names)
        # A record's last row replaces its earlier ones whole, so what that row leaves empty is no longer known.
        if file.keys.n_unique() < len(file.keys):
            parts[0] = parts[0].sort("since", maintain_order=True).unique("key", keep="last", maintain_order=True)
    in_file = frozenset(name.removeprefix(_FEATURE) for part in parts for name in _feature_columns(part))
    in_events = [field.name for field in fields if data.has_column(field, data.events)[1]]
    events = data.events
    if not (in_events and events and kind in events):
        return [FileRecords(part.drop("since"), in_file) for part in parts]
    add(events.table, events.roles[kind], events.roles["time"] if "time" in events else ALWAYS, None, in_events)
    merged = _latest_values(pl.concat(with_common_types(parts), how="diagonal_relaxed"))
    if not file:
        return [FileRecords(merged)]
    listed = merged["key"].is_in(parts[0]["key"].implode())
    return [FileRecords(merged.filter(listed), in_file.difference(in_events)), FileRecords(merged.filter(~listed))]


def _feature_columns(records: pl.DataFrame) -> list[str]:
    return [name for name in records.columns if name.startswith(_FEATURE)]


def _latest_values(versions: pl.DataFrame) -> pl.DataFrame:
    """Merge each key's rows into one, which has the last value of each feature that is not null."""
    versions = versions.drop_nulls("key").sort("since", maintain_order=True)
    return versions.group_by("key", maintain_order=True).agg(
        pl.col("at").filter("dated").max().fill_null(pl.max("at")),
        pl.col("dated").any(),
        *(pl.col(name).drop_nulls().last() for name in _feature_columns(versions)),
    )


def check_limits(data: DataFiles, kind: RecordKind, records: pl.DataFrame) -> None:
    """Raise an error that names the file and the line of the first record that the service would refuse."""
    values = records.select(pl.selectors.starts_with(_FEATURE))
    if values.width <= MAX_FEATURES and all(_depth(dtype) <= MAX_DEPTH for dtype in values.dtypes):
        # Encoding each record is slow, so it is skipped where a bound shows that none can be too long.
        longest = sum(len(column.name.encode()) + _size_bound(column) for column in values)
        if _JSON_BYTES_PER_BYTE * longest <= MAX_RECORD_BYTES:
            return
    for part in records.iter_slices(10 * BATCH):
        for key, text in as_json(part).select("key", "features").iter_rows():
            if reason := exceeded_limit(msgspec.json.decode(text), text.encode()):
                raise RankdError(
                    f"{_locate(data, kind, key)}: {reason}; shorten it, or leave a column out of the file."
                )


def _depth(dtype: object) -> int:
    """Count how deeply lists and structs are nested in a type."""
    if isinstance(dtype, pl.Struct):
        return 1 + max((_depth(field.dtype) for field in dtype.fields), default=0)
    return 1 + _depth(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else 0


def _size_bound(column: pl.Series) -> int:
    """Return a size that, times `_JSON_BYTES_PER_BYTE`, no value of the column exceeds as JSON with its punctuation."""
    if isinstance(column.dtype, pl.Struct):
        return sum(len(field.name.encode()) + _size_bound(field) for field in column.struct.unnest()) + 1
    if isinstance(column.dtype, pl.List | pl.Array):
        lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
        return int(lists.list.len().fill_null(0).to_numpy().max(initial=0)) * _size_bound(lists.explode()) + 1
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return 8
    if column.dtype not in (pl.String, pl.Categorical):
        return MAX_RECORD_BYTES
    texts = column.unique().cast(pl.String) if column.dtype == pl.Categorical else column
    return int(texts.str.len_bytes().fill_null(0).to_numpy().max(initial=0)) + 1


def _locate(data: DataFiles, kind: RecordKind, key: str) -> str:
    """Name the file and the line of a record's last row."""
    if (file := data.catalogues.get(kind)) and key in file.keys.cast(pl.String):
        table, keys = file.table, file.keys
    else:
        assert data.events is not None
        table, keys = data.events.table, data.events.roles[kind]
    return table.locate(int((keys.cast(pl.String) == key).arg_true()[-1]))


def as_json(records: pl.DataFrame) -> pl.DataFrame:
    """Turn `FileRecords.rows` into `key`, `features`, `at` and `dated`. `features` is JSON, without the null values."""

    def member(column: pl.Series) -> pl.Series:
        """Encode each value of a feature as `"name":value`."""
        name = column.name.removeprefix(_FEATURE)
        if column.dtype.is_nested():
            objects = [msgspec.json.encode({name: value}).decode() for value in column.to_list()]
            text = pl.Series(objects, dtype=pl.String)
        else:
            text = column.to_frame(name).to_struct().struct.json_encode()
        return text.str.strip_prefix("{").str.strip_suffix("}").set(column.is_null(), None)

    members = [pl.lit(member(column)) for column in records.get_columns()[3:]] or [pl.lit("")]
    features = "{" + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"
    return records.select("key", features.alias("features"), "at", "dated")


def latest_impressions(data: DataFiles) -> pl.DataFrame:
    """Return the impressions that a store would hold when the files end, if the config counts them for users."""
    if IMPRESSION not in data.config.counted_for_users():
        return NO_EVENTS
    # A few misdated rows must not make all the others look old.
    end = pl.col("time").quantile(0.995, "lower")
    return latest_entries(data.impressions().filter(pl.col("time") > end - IMPRESSION_TTL))


def latest_entries(events: pl.DataFrame) -> pl.DataFrame:
    """Return the events that a store's histories would keep: each user's last ones of each type, by user."""
    clicks = events.sort(pl.col("user").to_physical(), "time", pl.col("item").cast(pl.String) + ITEM_END)
    return clicks.filter(pl.int_range(pl.len()).reverse().over("user", "type") < HISTORY_LIMIT)


def as_history_entries(clicks: pl.DataFrame) -> list[HistoryEntry]:
    wanted = clicks.select("user", "item", "time", "request", "type")
    users, items, times, requests, types = (column.to_list() for column in wanted)
    return list(map(history_entry, users, items, times, requests, repeat(None), types))


def batches_by_user(clicks: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Cut clicks that are sorted by user into batches, so that all of a user's clicks are in one batch."""
    start = 0
    for end in clicks["user"].to_physical().rle().struct.field("len").cum_sum():
        if end - start >= BATCH or end == len(clicks):
            yield clicks[start:end]
            start = end


def matching_window(config: Config) -> int:
    """Return how far apart a file's time and the store's time of one event may be.

    A file may date an event by its impression, which came up to a label's window before it.
    """
    return max([config.data.label_window, *config.windows.values()])


class _FilteredCounters(BatchCounters):
    """Batch counters that leave out the events which `event_filter` refuses."""

    event_filter: EventFilter | None = None

    def _updates_by_shard(self, counter: ItemCounter, count: int) -> Iterator[CounterUpdates]:
        for events in super()._updates_by_shard(counter, count):
            if self.event_filter:
                chosen = events.ids != 0
                chosen[chosen] = self.event_filter(events.ids[chosen], events.states[chosen, 0])
                events = CounterUpdates._make(column[chosen] for column in events)
            yield events


class EventCounts:
    """What the files' events add to counters.

    `all` has each counter's sum of all its events. `span` has the times of the first and the last event, if any.
    """

    def __init__(self, data: DataFiles, now: int) -> None:
        events = data.events
        self.all = NO_COUNTS
        self.span: tuple[int, int] | None = None
        if data.config.counters.enabled and events is not None and "item" in events and "time" in events:
            source = FileSource(data, lenient=True)
            source.counted_events = source.counted_events.with_columns(pl.col("time").clip(upper_bound=now))
            self._counters = _FilteredCounters(source, source.ids(), data.config.counted())
            self.all = self._counters.totals()
        if len(self.all.ids):
            self.span = int(self.all.states[:, 1].min()), int(self.all.states[:, 0].max())

    def filtered(self, event_filter: EventFilter) -> CounterUpdates:
        """Sum each counter again, over only the events that the filter picks."""
        self._counters.event_filter = event_filter
        return self._counters.totals()
