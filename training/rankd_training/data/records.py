"""The files' users, items, clicks and counters as writes to the store."""

from itertools import repeat

import msgspec
import polars as pl

from rankd.features.schema import MAX_HISTORY
from rankd.store.history import ITEM_END, Click, click
from rankd.store.records import Kind
from rankd_training.data import columns
from rankd_training.data.counts import BatchCounters
from rankd_training.data.facts import NO_COUNTS, Counts
from rankd_training.data.file_facts import FileFacts
from rankd_training.data.files import Table, with_common_types
from rankd_training.data.log import UPDATED_AT, Log
from rankd_training.data.timeline import ALWAYS


def current_records(log: Log, kind: Kind, now: int) -> pl.DataFrame:
    """For each id: `key`, `at`, and the latest value of each feature, under its name with a dot in front.

    All columns of the users' or the items' file are kept, so that a later schema needs no reload. Without an
    `updated_at` column, `at` is when the file was last changed, so a repeated load undoes no write made since.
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
            since=since, at=pl.lit(at, pl.Int64).fill_null(changed).clip(0, now)
        )
        parts.append(frame.with_columns(column.alias(f".{name}") for name, column in values.items()))

    if file := log.catalogues.get(kind):
        names = [name for name in file.table.frame.columns if name and name not in (id_name, UPDATED_AT)]
        since = ALWAYS if file.updated_at is None else file.updated_at.fill_null(ALWAYS) - 1
        add(file.table, file.keys, since, file.updated_at, names)
        # A version is whole: what its row leaves empty is no longer known.
        if file.keys.n_unique() < len(file.keys):
            parts[0] = parts[0].sort("since", maintain_order=True).unique("key", keep="last", maintain_order=True)
    names = [field.name for field in fields if log.has_column(field, log.events)[1]]
    if names and (events := log.events) and kind in events:
        add(events.table, events.roles[kind], events.roles["time"] if "time" in events else ALWAYS, None, names)
    elif parts:
        return parts[0].drop("since")
    if not parts:
        return pl.DataFrame()
    merged = (
        pl.concat(with_common_types(parts), how="diagonal_relaxed").drop_nulls("key").sort("since", maintain_order=True)
    )
    names = [name for name in merged.columns if name.startswith(".")]
    return merged.group_by("key", maintain_order=True).agg(
        pl.col("at").max(), *(pl.col(name).drop_nulls().last() for name in names)
    )


def as_json(records: pl.DataFrame) -> pl.DataFrame:
    """`key`, `features` and `at`."""

    def member(column: pl.Series) -> pl.Series:
        name = column.name[1:]
        if column.dtype.is_nested():
            text = pl.Series(
                [msgspec.json.encode({name: value}).decode() for value in column.to_list()], dtype=pl.String
            )
        else:
            text = column.to_frame(name).to_struct().struct.json_encode()
        return text.str.strip_prefix("{").str.strip_suffix("}").set(column.is_null(), None)

    members = [pl.lit(member(column)) for column in records.get_columns()[2:]] or [pl.lit("")]
    return records.select("key", features="{" + pl.concat_str(members, separator=",", ignore_nulls=True) + "}", at="at")


def latest_clicks(log: Log) -> pl.DataFrame:
    """Those that a store would keep."""
    clicks = log.clicks().sort(pl.col("user").to_physical(), "time", pl.col("item").cast(pl.String) + ITEM_END)
    return clicks.filter(pl.int_range(pl.len()).reverse().over("user", "type") < MAX_HISTORY)


def entries(clicks: pl.DataFrame) -> list[Click]:
    users, items, times, requests, types = (
        c.to_list() for c in clicks.select("user", "item", "time", "request", "type")
    )
    return list(map(click, users, items, times, requests, repeat(None), types))


def counter_states(log: Log, now: int) -> Counts:
    """What the events add to each counter."""
    events = log.events
    if not (log.config.counters.enabled and events is not None and "item" in events and "time" in events):
        return NO_COUNTS
    facts = FileFacts(log, lenient=True)
    facts.tallies = facts.tallies.with_columns(pl.col("time").clip(upper_bound=now))
    return BatchCounters(facts, facts.ids(), log.config.counted()).totals()
