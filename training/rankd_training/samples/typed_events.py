"""Applying attribution to a file that has one row for each event, with its type in the column `data.event_type`.

The result has one row for each impression, with a column for each label, like a log that came labelled.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from rankd.errors import RankdError
from rankd.features.schema import CLICK, IMPRESSION
from rankd_training.config import Config
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text
from rankd_training.io.log_shapes import EVENT_TIME_PREFIX
from rankd_training.samples.attribution import (
    AMOUNT,
    IS_ATTRIBUTED,
    attribute,
    event_role,
    is_first_impression,
    labels_by_row,
)

NO_UNATTRIBUTED = pl.DataFrame(
    schema={"user": pl.String, "item": pl.String, "time": pl.Int64, "request": pl.String, "type": pl.String}
)


class LabelledLog(NamedTuple):
    """A log with one row for each shown item.

    `unattributed` holds the events that set no row's label, since they are late, unmatched or repeats. They still
    enter histories and counters.
    """

    rows: Table
    unattributed: pl.DataFrame = NO_UNATTRIBUTED


def label_impressions(config: Config, table: Table) -> LabelledLog:
    """Make a row of each impression, and label it from the other events. Without impressions, clicks are the rows."""
    data = config.data
    events = _read_events(config, table)
    rows = _row_events(config, table, events)
    regressions = {head.name if k else CLICK for k, head in enumerate(config.heads) if head.regression}
    timed = data.timestamp in table
    result = table.take(rows["line"].to_numpy().astype(np.intp))
    if data.label and not data.impression:
        main_labels = rows.select(AMOUNT).to_series() if CLICK in regressions else pl.ones(len(rows), eager=True)
        result = result.with_columns(main_labels.alias(data.label))
    unattributed = [NO_UNATTRIBUTED]
    for name, column, window in _labels_to_attribute(config):
        of_type = events.filter(type=name).sort("sent", maintain_order=True)
        if timed:  # an event that was sent twice counts once, as it does over HTTP
            identifiable = pl.col("person").is_not_null() | pl.col("request").is_not_null()
            of_type = of_type.filter(pl.struct(pl.exclude("line")).is_first_distinct() | ~identifiable)
        of_type = attribute(of_type, rows, window)
        found = labels_by_row(of_type, len(rows), "sent")
        labels = found["amount"].fill_null(0) if name in regressions else found["first"].is_not_null().cast(pl.Float64)
        result = result.with_columns(labels.alias(column))
        if timed:  # a row must not see its own events, so an early one is given the row's time
            event_times = found["first"].clip(lower_bound=rows["sent"])
            result = result.with_columns(event_times.alias(EVENT_TIME_PREFIX + column))
        unattributed.append(_unattributed(of_type, rows))
    return LabelledLog(result, pl.concat(unattributed))


def _labels_to_attribute(config: Config) -> list[tuple[str, str, int]]:
    """List each label's event type, the column that it will fill, and its attribution window."""
    data = config.data
    labels = [(CLICK, data.label, data.label_window)] if data.label and data.impression else []
    for name, column in config.event_columns().items():
        labels.append((name, column, config.windows.get(name, data.label_window)))
    return labels


def _unattributed(attributed: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the events that label no row, and those that label a row which an earlier event has labelled."""
    shown_at = pl.when(IS_ATTRIBUTED).then(rows["sent"].gather(attributed["row"]))
    events = attributed.with_columns(
        user="person", time=pl.max_horizontal("sent", shown_at), row=pl.when(IS_ATTRIBUTED).then("row")
    )
    events = events.filter(pl.col("row").is_null() | ~pl.col("row").is_first_distinct())
    return events.select(NO_UNATTRIBUTED.columns).cast(NO_UNATTRIBUTED.schema)


def _row_events(config: Config, table: Table, events: pl.DataFrame) -> pl.DataFrame:
    """Return the events that become rows, deduplicated and in the file's order."""
    data = config.data
    path = table.sources[0].path
    if not (data.impression or data.clicks_only) and (events["type"] == IMPRESSION).any():
        raise config.error(
            f'{path} has impressions in {data.event_type}. Set data.impression = "impression" to learn from them, or'
            " data.clicks_only = true to leave them out."
        )
    rows = events.filter(type=IMPRESSION if data.impression else CLICK)
    if not len(rows):
        present = ", ".join(_event_types(config, table).drop_nulls().unique(maintain_order=True)[:10])
        main = (data.impression or data.click).lower()
        raise RankdError(f'{path} has no "{main}" in {data.event_type}, which holds: {present}.')
    ordered = rows if rows["sent"].is_sorted() else rows.sort("sent", maintain_order=True)
    if data.timestamp not in table:
        ordered = ordered.with_columns(sent=pl.lit(None, pl.Int64))
    first = ordered.select(is_first_impression("person")).to_series()
    return rows if first.all() else rows.filter(pl.col("line").is_in(ordered["line"].filter(first).implode()))


def _event_types(config: Config, table: Table) -> pl.Series:
    assert config.data.event_type
    return as_text(table.frame[config.data.event_type]).str.strip_chars().str.to_lowercase()


def _read_events(config: Config, table: Table) -> pl.DataFrame:
    """Parse the columns that attribution reads. `type` is each event's role, and `line` is its row in the table."""
    data = config.data
    types = config.event_types()
    assert data.event_type
    for name in (data.event_type, data.item_id, data.request_id if data.request_id in table else data.user_id):
        table.require(name, "data.event_type")
    value_readers = [f'the regression on "{head.name}"' for head in config.heads if head.regression]
    if types.threshold is not None:
        value_readers.append("data.threshold")
    for reader in value_readers:
        table.require("value", reader)

    def ids(name: str) -> pl.Series | pl.Expr:
        return columns.keys(table, name, pl.Categorical) if name in table else pl.lit(None, pl.Categorical)

    events = _event_types(config, table).to_frame("type")
    events = events.with_columns(
        person=ids(data.user_id),
        item=ids(data.item_id),
        request=ids(data.request_id),
        sent=columns.times(table, data.timestamp, hours=True) if data.timestamp in table else pl.lit(0, pl.Int64),
        value=columns.numbers(table, "value") if value_readers else pl.lit(None, pl.Float64),
    )
    columns.refuse(table, data.timestamp, events["sent"].is_null(), "every row needs its time")
    return events.with_columns(type=event_role(types.with_types_in_use(types.own)).cast(pl.Categorical)).with_row_index(
        "line"
    )
