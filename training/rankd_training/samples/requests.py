"""Event rows as requests in time order. It works on runs of like rows, which takes far less memory than on each."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.store.records import Kind
from rankd_training.io.columns import Index, codes


def runs_of(columns: Iterable[NDArray[Any]]) -> Index:
    """Where each stretch of equal rows starts, and then their number."""
    changes: Any = False
    for column in columns:
        changes = changes | np.append(np.ones(min(1, len(column)), bool), column[1:] != column[:-1])
    return np.flatnonzero(np.append(changes, True))


def in_order(rows: pl.DataFrame, runs: Index, order: Index) -> pl.DataFrame:
    return rows if (np.diff(order) > 0).all() else rows[spread(runs[order], np.diff(runs)[order])]


def spread(starts: Index, sizes: Index) -> Index:
    """`sizes[k]` numbers from each `starts[k]`, where no size is 0."""
    steps = np.ones(sizes.sum(), np.intp)
    steps[sizes.cumsum() - sizes] = starts - np.append(0, (starts + sizes - 1)[:-1])
    return steps.cumsum(out=steps)


def by_request(given: pl.DataFrame, ids: dict[Kind, pl.Series], now: int) -> pl.DataFrame:
    """The rows in time order, each with the number of its request and the time of the request's first row."""
    rows = given.with_columns(
        **{kind: codes(given[kind], ids[kind]) if kind in given else pl.lit(0, pl.Int32) for kind in ids},
        time=pl.col("time") if "time" in given else pl.lit(now, pl.Int64),
        drawn=False,
    )
    if "request" in given:
        alone, key = pl.col("request").is_null(), "request"
    else:  # what a user did in one moment has one user side
        alone, key = (pl.col("user") == 0) | ("time" not in given), "time"
    group = ["part", "user", key, *["page"] * ("page" in given)]
    starts = pl.any_horizontal(alone, *(pl.col(name).ne_missing(pl.col(name).shift()) for name in group))
    runs = np.append(np.flatnonzero(rows.select(starts).to_series()), len(rows))
    earliest = np.minimum.reduceat(rows["time"].to_numpy(), runs[:-1]) if len(rows) else rows["time"]
    first = rows[runs[:-1]].with_columns(time=earliest).with_row_index("run")
    first = first.with_columns(
        time=pl.when(alone).then("time").otherwise(pl.col("time").min().over(group)),
        request=pl.when(alone).then("row").otherwise(pl.col("row").min().over(group)),
    ).sort("time", "request", "row")
    order = first["run"].to_numpy().astype(np.intp)
    rows, sizes = in_order(rows.drop("time", "request", strict=False), runs, order), np.diff(runs)[order]
    numbers = first["request"].rle_id().cast(pl.Int32)
    rows = rows.with_columns(time=first["time"].to_numpy().repeat(sizes), request=numbers.to_numpy().repeat(sizes))
    return rows if "now" in given else rows.with_columns(now="time")


def request_names(first: pl.DataFrame) -> pl.Series:
    """Of requests, from the first row of each."""
    names = [pl.col("request").cast(pl.String)] if "request" in first else []
    names += [pl.concat_str("user", "time", separator=" ")] if "user" in first and "time" in first else []
    return first.select(pl.coalesce(*names, pl.col("row").cast(pl.String))).to_series()


def from_boundary(boundary: tuple[int, str]) -> pl.Expr:
    """Whether a request, by its `time` and `name`, is this one or a later one."""
    time, name = boundary
    return (pl.col("time") > time) | ((pl.col("time") == time) & (pl.col("name") >= pl.lit(name)))
