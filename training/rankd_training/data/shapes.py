"""Logs of other shapes as one row for each shown item."""

import numpy as np
import polars as pl

from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.data import columns
from rankd_training.data.files import Table, as_text

WHEN = "\0"  # before a label's column: when its event came, where the file tells


def as_rows(config: Config, table: Table) -> Table:
    if not len(table):
        return table
    return (
        _from_lists(config, table)
        if config.data.shown
        else _from_types(config, table)
        if config.data.event_type
        else table
    )


def entries(column: pl.Series) -> pl.Series:
    """Lists of text, from lists, or from text such as `1 2`, `1|2` and `["a", "b"]`."""
    if column.dtype.is_nested():
        return column.cast(pl.List(pl.String))
    return as_text(column).str.extract_all(r"""[^\s,;|\[\]'"]+""")


def _from_lists(config: Config, table: Table) -> Table:
    """Without a column of clicked ids, each entry ends in its label: `N1-1 N2-0`."""
    data = config.data
    assert data.shown and data.label
    lists = entries(table.require(data.shown, "data.shown"))
    flat = lists.to_frame("id").with_row_index("row").filter(pl.col("id").list.len() > 0).explode("id")
    rows = table.take(flat["row"].to_numpy().astype(np.intp))
    if data.clicked:
        clicks = entries(table.require(data.clicked, "data.clicked")).to_frame("id").with_row_index("row").explode("id")
        flat, clicks = (part.with_columns(pl.col("id").str.replace(r"^(\d+)\.0$", "$1")) for part in (flat, clicks))
        found = flat.join(clicks.unique().with_columns(hit=True), ["row", "id"], "left", maintain_order="left")
        ids, labels = flat["id"], found["hit"].is_not_null().cast(pl.Int8)
    else:
        ids, labels = flat["id"].str.head(-2), flat["id"].str.extract(r".-([01])$")
        columns.refuse(rows, data.shown, labels.is_null(), "expected entries such as N1-0, or a column in data.clicked")
    request = [] if data.request_id in table else [flat["row"].alias(data.request_id)]
    rows = Table(rows.frame.drop(filter(None, [data.shown, data.clicked])), rows.sources)
    return rows.with_columns(ids.alias(data.item_id), labels.alias(data.label), *request)


def _from_types(config: Config, table: Table) -> Table:
    """An event labels the last impression of its item in its request, or else for its user, within its window.

    Without impressions, the clicks are the rows.
    """
    data = config.data
    assert data.event_type
    kinds = as_text(table.require(data.event_type, "data.event_type")).str.strip_chars().str.to_lowercase()
    keys = [name for name in (data.request_id, data.user_id) if name in table]
    table.require(data.item_id, "data.event_type")
    if not keys:
        table.require(data.user_id, "data.event_type")
    events = pl.DataFrame({name: columns.keys(table, name) for name in (*keys, data.item_id)}).select(
        *(pl.col(name).alias(f"key{k}") for k, name in enumerate(keys)), kind=kinds, item=pl.col(data.item_id)
    )
    timed = data.timestamp in table
    events = events.with_columns(
        time=columns.times(table, data.timestamp, hours=True) if timed else pl.lit(0, pl.Int64)
    )
    columns.refuse(table, data.timestamp, events["time"].is_null(), "every row needs its time")
    rows = events.with_row_index("row").filter(kind=(main := (data.impression or data.click).lower()))
    if not len(rows):
        present = ", ".join(kinds.drop_nulls().unique(maintain_order=True)[:10])
        raise RankdError(f'{table.sources[0].path} has no "{main}" in {data.event_type}, which holds: {present}.')
    wanted = {data.label: (data.click, data.label_window)} if data.label else {}
    wanted |= {
        column: (column, config.windows.get(name, data.label_window)) for name, column in config.event_columns().items()
    }
    result = table.take(rows["row"].to_numpy().astype(np.intp))
    for column, (kind, window) in wanted.items():
        own, shown = events.filter(kind=kind.lower()).sort("time"), rows.sort("time", maintain_order=True)
        tries = [
            own.join_asof(shown.drop_nulls(key), on="time", by=[key, "item"], tolerance=window, check_sortedness=False)[
                "row"
            ]
            for key in (f"key{k}" for k in range(len(keys)))
        ]
        first = own.select("time", row=pl.coalesce(tries)).group_by("row").agg(pl.min("time"))
        when = rows.select("row").join(first, "row", "left", maintain_order="left")["time"]
        result = result.with_columns(
            when.is_not_null().cast(pl.Int8).alias(column), *[when.alias(WHEN + column)] * timed
        )
    return result
