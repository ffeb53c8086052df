"""Logs of other shapes as one row for each shown item."""

from typing import NamedTuple

import numpy as np
import polars as pl

from rankd.errors import RankdError
from rankd.features.schema import CLICK
from rankd.store.event_types import IMPRESSION
from rankd_training.config import Config
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text
from rankd_training.samples.attribution import AMOUNT, LABELS_ITS_ROW, attribute, first_showing, labels_of, role

WHEN = "\0"  # before a label's column: when its event came, where the file tells


class ReshapedLog(NamedTuple):
    rows: Table
    loose: pl.DataFrame  # user, item, time, request, type: events that label no row, and still enter histories


_LOOSE = {"user": pl.String, "item": pl.String, "time": pl.Int64, "request": pl.String, "type": pl.String}
NONE_LOOSE = pl.DataFrame(schema=_LOOSE)


def as_rows(config: Config, table: Table) -> ReshapedLog:
    if len(table) and config.data.event_type:
        return _from_types(config, table)
    return ReshapedLog(from_lists(config, table) if len(table) and config.data.shown else table, NONE_LOOSE)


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


def _from_types(config: Config, table: Table) -> ReshapedLog:
    """Without impressions, the clicks are the rows."""
    data, events = config.data, _typed_events(config, table)
    rows = _shown(config, table, events)
    wanted = [(CLICK, data.label, data.label_window)] if data.label and data.impression else []
    wanted += [(n, column, config.windows.get(n, data.label_window)) for n, column in config.event_columns().items()]
    amounts = {head.name if k else CLICK for k, head in enumerate(config.heads) if head.regression}
    result, loose = table.take(rows["line"].to_numpy().astype(np.intp)), [NONE_LOOSE]
    if data.label and not data.impression:
        own_labels = rows.select(AMOUNT).to_series() if CLICK in amounts else pl.ones(len(rows), eager=True)
        result = result.with_columns(own_labels.alias(data.label))
    timed = data.timestamp in table
    for name, column, window in wanted:
        own = events.filter(type=name).sort("sent", maintain_order=True)
        if timed:  # as over HTTP, the very same event counts once
            known = pl.col("person").is_not_null() | pl.col("request").is_not_null()
            own = own.filter(pl.struct(pl.exclude("line")).is_first_distinct() | ~known)
        own = attribute(own, rows, window)
        found = labels_of(own, len(rows), "sent")
        labels = found["amount"].fill_null(0) if name in amounts else found["first"].is_not_null().cast(pl.Float64)
        # A row must not see its own events, so those that overtook it are known from its time.
        when = found["first"].clip(lower_bound=rows["sent"])
        result = result.with_columns(labels.alias(column), *[when.alias(WHEN + column)] * timed)
        shown = pl.when(LABELS_ITS_ROW).then(rows["sent"].gather(own["row"]))
        own = own.with_columns(
            user="person", time=pl.max_horizontal("sent", shown), row=pl.when(LABELS_ITS_ROW).then("row")
        )
        extra = own.filter(pl.col("row").is_null() | ~pl.col("row").is_first_distinct())
        loose.append(extra.select(*_LOOSE).cast(NONE_LOOSE.schema))
    return ReshapedLog(result, pl.concat(loose))


def _shown(config: Config, table: Table, events: pl.DataFrame) -> pl.DataFrame:
    """The events that make rows, in the file's order."""
    data, path = config.data, table.sources[0].path
    if not (data.impression or data.clicks_only) and (events["type"] == IMPRESSION).any():
        raise config.error(
            f'{path} has impressions in {data.event_type}. Set data.impression = "impression" to learn from them, or'
            " data.clicks_only = true to leave them out."
        )
    rows = events.filter(type=IMPRESSION if data.impression else CLICK)
    if not len(rows):
        present = ", ".join(_types(config, table).drop_nulls().unique(maintain_order=True)[:10])
        main = (data.impression or data.click).lower()
        raise RankdError(f'{path} has no "{main}" in {data.event_type}, which holds: {present}.')
    ordered = rows if rows["sent"].is_sorted() else rows.sort("sent", maintain_order=True)
    if data.timestamp not in table:
        ordered = ordered.with_columns(sent=pl.lit(None, pl.Int64))
    first = ordered.select(first_showing("person")).to_series()
    return rows if first.all() else rows.filter(pl.col("line").is_in(ordered["line"].filter(first).implode()))


def _types(config: Config, table: Table) -> pl.Series:
    assert config.data.event_type
    return as_text(table.frame[config.data.event_type]).str.strip_chars().str.to_lowercase()


def _typed_events(config: Config, table: Table) -> pl.DataFrame:
    """The columns that attribution reads, each event's role in `type`, and its place in the table in `line`."""
    data, types = config.data, config.event_types()
    assert data.event_type
    for name in (data.event_type, data.item_id, data.request_id if data.request_id in table else data.user_id):
        table.require(name, "data.event_type")
    readers = [f'the regression on "{head.name}"' for head in config.heads if head.regression]
    for reader in (readers := readers + ["data.threshold"] * (types.threshold is not None)):
        table.require("value", reader)
    names = {"person": data.user_id, "item": data.item_id, "request": data.request_id}
    events = _types(config, table).to_frame("type")
    events = events.with_columns(
        **{
            key: columns.keys(table, name, pl.Categorical) if name in table else pl.lit(None, pl.Categorical)
            for key, name in names.items()
        },
        sent=columns.times(table, data.timestamp, hours=True) if data.timestamp in table else pl.lit(0, pl.Int64),
        value=columns.numbers(table, "value") if readers else pl.lit(None, pl.Float64),
    )
    columns.refuse(table, data.timestamp, events["sent"].is_null(), "every row needs its time")
    return events.with_columns(type=role(types.having_seen(types.own)).cast(pl.Categorical)).with_row_index("line")
