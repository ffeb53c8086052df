"""Logs of other shapes as one row for each shown item."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rankd.clock import MINUTE
from rankd.errors import RankdError
from rankd.features.schema import CLICK
from rankd_training.config import Config
from rankd_training.data import columns
from rankd_training.data.files import Table, as_text

WHEN = "\0"  # before a label's column: when its event came, where the file tells


class Shaped(NamedTuple):
    rows: Table
    loose: pl.DataFrame  # user, item, time, request, type: events that label no row, and still enter histories


_LOOSE = {"user": pl.String, "item": pl.String, "time": pl.Int64, "request": pl.String, "type": pl.String}
NONE_LOOSE = pl.DataFrame(schema=_LOOSE)
OVERTAKING = MINUTE  # how far an event's time may be ahead of its impression's


def as_rows(config: Config, table: Table) -> Shaped:
    if len(table) and config.data.event_type:
        return _from_types(config, table)
    return Shaped(from_lists(config, table) if len(table) and config.data.shown else table, NONE_LOOSE)


def entries(column: pl.Series) -> pl.Series:
    """Lists of text, from lists, or from text such as `1 2`, `1|2` and `["a", "b"]`."""
    if column.dtype.is_nested():
        return column.cast(pl.List(pl.String))
    return as_text(column).str.extract_all(r"""[^\s,;|\[\]'"]+""")


def from_lists(config: Config, table: Table, *, labelled: bool = True) -> Table:
    """Without a column of clicked ids, each entry ends in its label: `N1-1 N2-0`."""
    data = config.data
    assert data.shown and data.label
    lists = entries(table.require(data.shown, "data.shown"))
    flat = lists.to_frame("id").with_row_index("row").filter(pl.col("id").list.len() > 0).explode("id")
    rows = table.take(flat["row"].to_numpy().astype(np.intp))
    if data.clicked and data.clicked not in table and not labelled:
        ids, labels = flat["id"], pl.zeros(len(flat), pl.Int8, eager=True)
    elif data.clicked:
        clicks = entries(table.require(data.clicked, "data.clicked")).to_frame("id").with_row_index("row").explode("id")
        flat, clicks = (part.with_columns(pl.col("id").str.replace(r"^(\d+)\.0$", "$1")) for part in (flat, clicks))
        found = flat.join(clicks.unique().with_columns(hit=True), ["row", "id"], "left", maintain_order="left")
        ids, labels = flat["id"], found["hit"].is_not_null().cast(pl.Int8)
    else:
        ids, labels = flat["id"].str.head(-2), flat["id"].str.extract(r".-([01])$")
        columns.refuse(rows, data.shown, labels.is_null(), "expected entries such as N1-0, or a column in data.clicked")
    request = [] if data.request_id in table else [flat["row"].alias(data.request_id)]
    rows = Table(rows.frame.drop(filter(None, [data.shown, data.clicked]), strict=False), rows.sources)
    return rows.with_columns(ids.alias(data.item_id), labels.alias(data.label), *request)


def _from_types(config: Config, table: Table) -> Shaped:
    """Without impressions, the clicks are the rows."""
    data, events = config.data, _typed_events(config, table)
    rows = events.filter(kind=(main := (data.impression or data.click).lower()))
    if not len(rows):
        present = ", ".join(events["kind"].drop_nulls().unique(maintain_order=True)[:10])
        raise RankdError(f'{table.sources[0].path} has no "{main}" in {data.event_type}, which holds: {present}.')
    wanted = [(CLICK, data.label, data.click, data.label_window)] if data.label else []
    wanted += [
        (n, column, column, config.windows.get(n, data.label_window)) for n, column in config.event_columns().items()
    ]
    amounts = {head.name if k else CLICK for k, head in enumerate(config.heads) if head.regression}
    result, loose = table.take(rows["row"].to_numpy().astype(np.intp)), [NONE_LOOSE]
    for name, column, kind, window in wanted:
        own = events.filter(kind=kind.lower()).sort("time", maintain_order=True)
        own = own.with_columns(
            match=_impressions(own, rows.sort("time", maintain_order=True), window), type=pl.lit(name)
        )
        value = pl.lit(1.0)
        if name in amounts:
            table.require("value", f'the regression on "{name}"')
            own, value = (
                own.with_columns(value=columns.numbers(table, "value").gather(own["row"])),
                pl.col("value").fill_null(1).sum(),
            )
        found = own.group_by(row="match").agg(when=pl.min("time"), label=value)
        found = rows.select("row", "time").join(found, "row", "left", maintain_order="left")
        labels, when = (
            found["label"].fill_null(0),
            found.select(pl.when(pl.col("when") < pl.col("time")).then("time").otherwise("when")).to_series(),
        )
        result = result.with_columns(labels.alias(column), *[when.alias(WHEN + column)] * (data.timestamp in table))
        loose.append(own.filter(pl.col("match").is_null() | ~pl.col("match").is_first_distinct()).select(*_LOOSE))
    return Shaped(result, pl.concat(loose))


def _typed_events(config: Config, table: Table) -> pl.DataFrame:
    """row, kind, user, item, request and time."""
    data = config.data
    assert data.event_type
    for name in (data.event_type, data.item_id, data.request_id if data.request_id in table else data.user_id):
        table.require(name, "data.event_type")
    names = {"user": data.user_id, "item": data.item_id, "request": data.request_id}
    kinds = as_text(table.frame[data.event_type]).str.strip_chars().str.to_lowercase()
    events = kinds.to_frame("kind").with_columns(
        **{
            role: columns.keys(table, name) if name in table else pl.lit(None, pl.String)
            for role, name in names.items()
        },
        time=columns.times(table, data.timestamp, hours=True) if data.timestamp in table else pl.lit(0, pl.Int64),
    )
    columns.refuse(table, data.timestamp, events["time"].is_null(), "every row needs its time")
    return events.with_row_index("row")


def _impressions(events: pl.DataFrame, rows: pl.DataFrame, window: int) -> pl.Series:
    """The row that each event labels: its item's last in its request, or else for its user, within the window."""
    ways: list[tuple[Any, int]] = [("backward", window), ("forward", OVERTAKING)]
    tries = [
        events.drop("row").join_asof(
            rows.drop_nulls(key), on="time", by=[key, "item"], strategy=way, tolerance=reach, check_sortedness=False
        )["row"]
        for key in ("request", "user")
        for way, reach in ways
    ]
    return pl.select(pl.coalesce(tries)).to_series()
