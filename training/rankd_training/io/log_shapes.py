"""Logs that have one row for each request, with its items in a list, reshaped to one row for each shown item.

A log with one row for each impression or click needs attribution, so `samples.typed_events` reshapes that kind.
"""

import numpy as np
import polars as pl

from rankd_training.config import Config
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text

# Reshaping can add a hidden column with the time of each label's event. Its name is this prefix and the label's column.
EVENT_TIME_PREFIX = "\0"


def parse_lists(column: pl.Series) -> pl.Series:
    """Return lists of text, from a column of lists or from text such as `1 2`, `1|2` and `["a", "b"]`."""
    if column.dtype.is_nested():
        return column.cast(pl.List(pl.String))
    return as_text(column).str.extract_all(r"""[^\s,;|\[\]'"]+""")


def explode_shown_lists(config: Config, table: Table, *, labelled: bool = True) -> Table:
    """Return one row for each item in the `data.shown` lists, with its id, its label and its request.

    The labels come from the `data.clicked` lists. Without that setting, each entry ends in its label: `N1-1 N2-0`.
    Unless `labelled` is set, the table may lack the clicked column, and then every label is 0.
    """
    data = config.data
    assert data.shown and data.label
    lists = parse_lists(table.require(data.shown, "data.shown"))
    shown = lists.to_frame("id").with_row_index("row").filter(pl.col("id").list.len() > 0).explode("id")
    rows = table.take(shown["row"].to_numpy().astype(np.intp))
    if data.clicked and data.clicked not in table and not labelled:
        ids = shown["id"]
        labels = pl.zeros(len(shown), pl.Int8, eager=True)
    elif data.clicked:
        clicks = parse_lists(table.require(data.clicked, "data.clicked")).to_frame("id").with_row_index("row")
        whole_number = pl.col("id").str.replace(r"^(\d+)\.0$", "$1")  # a column of floats spells the id 7 as 7.0
        shown = shown.with_columns(whole_number)
        clicks = clicks.explode("id").with_columns(whole_number)
        found = shown.join(clicks.unique().with_columns(hit=True), ["row", "id"], "left", maintain_order="left")
        ids = shown["id"]
        labels = found["hit"].is_not_null().cast(pl.Int8)
    else:
        ids = shown["id"].str.head(-2)
        labels = shown["id"].str.extract(r".-([01])$")
        columns.refuse(rows, data.shown, labels.is_null(), "expected entries such as N1-0, or a column in data.clicked")
    request = [] if data.request_id in table else [shown["row"].alias(data.request_id)]
    rows = Table(rows.frame.drop(filter(None, [data.shown, data.clicked]), strict=False), rows.sources)
    return rows.with_columns(ids.alias(data.item_id), labels.alias(data.label), *request)
