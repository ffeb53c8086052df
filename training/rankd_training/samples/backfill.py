"""The files' users, items, clicks and counters as writes to the store."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.errors import RankdError
from rankd.features.counters import Ids
from rankd.features.schema import MAX_HISTORY
from rankd.store.feature_store import BATCH
from rankd.store.history import ITEM_END, HistoryEntry, click
from rankd.store.records import MAX_DEPTH, MAX_FEATURES, MAX_RECORD_BYTES, Kind, excess
from rankd_training.config import Config
from rankd_training.io import columns
from rankd_training.io.data_files import DataFiles
from rankd_training.io.event_tables import UPDATED_AT
from rankd_training.io.files import Table, with_common_types
from rankd_training.samples.counters import BatchCounters, _Counter
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.point_in_time import ALWAYS
from rankd_training.samples.source import NO_COUNTS, CounterUpdates

Choice = Callable[[Ids, NDArray[np.float64]], NDArray[np.bool_]]  # of events, by their counters and times


class FileRecords(NamedTuple):
    """For each id: `key`, `at`, `dated`, and the latest value of each feature, under its name with a dot in front.

    `at` is the row's `updated_at` if it is `dated`, and else when the file was last changed.
    """

    rows: pl.DataFrame
    columns: frozenset[str] = frozenset()  # the features that an empty cell takes away


def current_records(log: DataFiles, kind: Kind, now: int) -> list[FileRecords]:
    """Those of the users' or the items' file, and those that only the events tell of.

    All columns of that file are kept, so that a later schema needs no reload.
    """
    id_name = log.config.data.user_id if kind == "user" else log.config.data.item_id
    fields = [field for field in log.config.fields if field.side == kind and field.name != id_name]
    parts = []

    def add(table: Table, keys: pl.Series, since: pl.Series | int, at: pl.Series | None, names: list[str]) -> None:
        values = {name: columns.json_values(table.frame[name]) for name in names}
        for field in (field for field in fields if field.name in values):
            present = pl.Series(columns.feature(table, field).present)  # it refuses what the service could not read
            values[field.name] = pl.select(pl.when(present).then(columns.feature_values(table, field))).to_series()
        changed = min(now, max(source.path.stat().st_mtime_ns for source in table.sources) // 1_000_000)
        frame = pl.DataFrame({"key": keys.cast(pl.String)}).with_columns(
            since=since,
            at=pl.lit(at, pl.Int64).fill_null(changed).clip(0, now),
            dated=(pl.lit(at, pl.Int64) <= now).fill_null(False),
        )
        parts.append(frame.with_columns(column.alias(f".{name}") for name, column in values.items()))

    if file := log.catalogues.get(kind):
        names = [name for name in file.table.frame.columns if name and name not in (id_name, UPDATED_AT)]
        since = ALWAYS if file.updated_at is None else file.updated_at.fill_null(ALWAYS) - 1
        add(file.table, file.keys, since, file.updated_at, names)
        # A version is whole: what its row leaves empty is no longer known.
        if file.keys.n_unique() < len(file.keys):
            parts[0] = parts[0].sort("since", maintain_order=True).unique("key", keep="last", maintain_order=True)
    own = frozenset(name[1:] for part in parts for name in part.columns if name.startswith("."))
    names = [field.name for field in fields if log.has_column(field, log.events)[1]]
    if not (names and (events := log.events) and kind in events):
        return [FileRecords(part.drop("since"), own) for part in parts]
    add(events.table, events.roles[kind], events.roles["time"] if "time" in events else ALWAYS, None, names)
    merged = (
        pl.concat(with_common_types(parts), how="diagonal_relaxed").drop_nulls("key").sort("since", maintain_order=True)
    )
    merged = merged.group_by("key", maintain_order=True).agg(
        pl.col("at").filter("dated").max().fill_null(pl.max("at")),
        pl.col("dated").any(),
        *(pl.col(name).drop_nulls().last() for name in merged.columns if name.startswith(".")),
    )
    if not file:
        return [FileRecords(merged)]
    listed = merged["key"].is_in(parts[0]["key"].implode())
    return [FileRecords(merged.filter(listed), own.difference(names)), FileRecords(merged.filter(~listed))]


def check_limits(log: DataFiles, kind: Kind, records: pl.DataFrame) -> None:
    """Raise an error with the line of a record that the service would refuse."""
    values = records.select(pl.selectors.starts_with("."))
    if values.width <= MAX_FEATURES and all(_depth(dtype) <= MAX_DEPTH for dtype in values.dtypes):
        # Only a long record need be measured as JSON, where a byte of text takes six at most.
        longest = sum(len(column.name.encode()) + _longest(column) for column in values)
        if 6 * longest <= MAX_RECORD_BYTES:
            return
    for part in records.iter_slices(10 * BATCH):
        for key, text in as_json(part).select("key", "features").iter_rows():
            if reason := excess(msgspec.json.decode(text), text.encode()):
                raise RankdError(f"{_place(log, kind, key)}: {reason}; shorten it, or leave a column out of the file.")


def _depth(dtype: object) -> int:
    if isinstance(dtype, pl.Struct):
        return 1 + max((_depth(field.dtype) for field in dtype.fields), default=0)
    return 1 + _depth(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else 0


def _longest(column: pl.Series) -> int:
    """No value of the column takes over six times as many bytes as JSON, with its punctuation."""
    if isinstance(column.dtype, pl.Struct):
        return sum(len(field.name.encode()) + _longest(field) for field in column.struct.unnest()) + 1
    if isinstance(column.dtype, pl.List | pl.Array):
        lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
        return int(lists.list.len().fill_null(0).to_numpy().max(initial=0)) * _longest(lists.explode()) + 1
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return 8
    if column.dtype not in (pl.String, pl.Categorical):
        return MAX_RECORD_BYTES
    texts = column.unique().cast(pl.String) if column.dtype == pl.Categorical else column
    return int(texts.str.len_bytes().fill_null(0).to_numpy().max(initial=0)) + 1


def _place(log: DataFiles, kind: Kind, key: str) -> str:
    if (file := log.catalogues.get(kind)) and key in file.keys.cast(pl.String):
        table, keys = file.table, file.keys
    else:
        assert log.events is not None
        table, keys = log.events.table, log.events.roles[kind]
    return table.locate(int((keys.cast(pl.String) == key).arg_true()[-1]))


def as_json(records: pl.DataFrame) -> pl.DataFrame:
    """`key`, `features`, `at` and `dated`."""

    def member(column: pl.Series) -> pl.Series:
        name = column.name[1:]
        if column.dtype.is_nested():
            text = pl.Series(
                [msgspec.json.encode({name: value}).decode() for value in column.to_list()], dtype=pl.String
            )
        else:
            text = column.to_frame(name).to_struct().struct.json_encode()
        return text.str.strip_prefix("{").str.strip_suffix("}").set(column.is_null(), None)

    members = [pl.lit(member(column)) for column in records.get_columns()[3:]] or [pl.lit("")]
    features = "{" + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"
    return records.select("key", features.alias("features"), "at", "dated")


def latest_clicks(log: DataFiles) -> pl.DataFrame:
    """Those that a store would keep."""
    clicks = log.clicks().sort(pl.col("user").to_physical(), "time", pl.col("item").cast(pl.String) + ITEM_END)
    return clicks.filter(pl.int_range(pl.len()).reverse().over("user", "type") < MAX_HISTORY)


def entries(clicks: pl.DataFrame) -> list[HistoryEntry]:
    users, items, times, requests, types = (
        c.to_list() for c in clicks.select("user", "item", "time", "request", "type")
    )
    return list(map(click, users, items, times, requests, repeat(None), types))


def by_user(clicks: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Batches of clicks, which are in the order of their users, that each hold all those of a user."""
    start = 0
    for end in clicks["user"].to_physical().rle().struct.field("len").cum_sum():
        if end - start >= BATCH or end == len(clicks):
            yield clicks[start:end]
            start = end


def matching_window(config: Config) -> int:
    """A file may date an event by its impression, which came up to a label's window before it."""
    return max([config.data.label_window, *config.windows.values()])


class _Chosen(BatchCounters):
    choice: Choice | None = None

    def _shares(self, counter: _Counter, count: int) -> Iterator[CounterUpdates]:
        for events in super()._shares(counter, count):
            if self.choice:
                chosen = events.ids != 0
                chosen[chosen] = self.choice(events.ids[chosen], events.states[chosen, 0])
                events = CounterUpdates._make(column[chosen] for column in events)
            yield events


class EventCounts:
    """What the files' events add to counters. `span` is from the first event to the last, if there are any."""

    def __init__(self, log: DataFiles, now: int) -> None:
        events, self.all = log.events, NO_COUNTS
        self.span: tuple[int, int] | None = None
        if log.config.counters.enabled and events is not None and "item" in events and "time" in events:
            facts = FileSource(log, lenient=True)
            facts.tallies = facts.tallies.with_columns(pl.col("time").clip(upper_bound=now))
            self._counters = _Chosen(facts, facts.ids(), log.config.counted())
            self.all = self._counters.totals()
        if len(self.all.ids):
            self.span = int(self.all.states[:, 1].min()), int(self.all.states[:, 0].max())

    def chosen(self, choice: Choice) -> CounterUpdates:
        self._counters.choice = choice
        return self._counters.totals()
