"""Grouping event rows into requests, in time order.

The rows of a request are mostly neighbours already. So the work is done on runs of neighbouring rows, which takes far
less memory than doing it on each row.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.store.records import RecordKind
from rankd_training.io.columns import Index, codes


def run_boundaries(columns: Iterable[NDArray[Any]]) -> Index:
    """Return where each run of rows that are equal in all the columns starts, and then the number of rows."""
    is_start: Any = False
    for column in columns:
        changes: NDArray[np.bool_] = np.ones(len(column), np.bool_)
        changes[1:] = column[1:] != column[:-1]
        is_start = is_start | changes
    is_boundary: NDArray[np.bool_] = np.append(is_start, True)
    return np.flatnonzero(is_boundary)


def reorder_runs(rows: pl.DataFrame, runs: Index, order: Index) -> pl.DataFrame:
    """Put the runs of rows, given by their boundaries, in this order. Rows that are in order are not copied."""
    if (np.diff(order) > 0).all():
        return rows
    return rows[concatenated_ranges(runs[order], _run_sizes(runs, order))]


def _run_sizes(runs: Index, order: Index) -> Index:
    sizes: Index = np.diff(runs)
    return sizes[order]


def concatenated_ranges(starts: Index, sizes: Index) -> Index:
    """Return `sizes[k]` consecutive numbers from each `starts[k]`, all in one array. No size may be 0."""
    # The result is the running sum of steps that are 1 inside a range, and jump from each range's end to the next.
    steps = np.ones(sizes.sum(), np.intp)
    jumps: Index = starts.astype(np.intp)
    jumps[1:] -= starts[:-1] + sizes[:-1] - 1
    firsts: Index = sizes.cumsum() - sizes
    steps[firsts] = jumps
    return steps.cumsum(out=steps)


def by_request(given: pl.DataFrame, ids: dict[RecordKind, pl.Series], now: int) -> pl.DataFrame:
    """Sort a source's rows into requests in time order, and replace their users and items by positions in `ids`.

    Each row's `request` becomes the number of its request, and its `time` becomes the earliest in that request. Without
    request ids, what one user was shown in one moment is a request, since those rows share their user side.
    """
    rows = given.with_columns(
        **{kind: codes(given[kind], ids[kind]) if kind in given else pl.lit(0, pl.Int32) for kind in ids},
        time=pl.col("time") if "time" in given else pl.lit(now, pl.Int64),
        drawn=False,
    )
    # A row that is `alone` cannot be tied to any other, and is a request by itself.
    if "request" in given:
        alone = pl.col("request").is_null()
        keys = ["part", "user", "request"]
    else:
        alone = (pl.col("user") == 0) | ("time" not in given)
        keys = ["part", "user", "time"]
    if "page" in given:
        keys.append("page")
    is_start = pl.any_horizontal(alone, *(pl.col(name).ne_missing(pl.col(name).shift()) for name in keys))
    runs: Index = np.flatnonzero(rows.select(is_start).to_series())
    runs = np.append(runs, len(rows))
    earliest = np.minimum.reduceat(rows["time"].to_numpy(), runs[:-1]) if len(rows) else rows["time"]
    first_rows = rows[runs[:-1]].with_columns(time=earliest).with_row_index("run")
    first_rows = first_rows.with_columns(
        time=pl.when(alone).then("time").otherwise(pl.col("time").min().over(keys)),
        request=pl.when(alone).then("row").otherwise(pl.col("row").min().over(keys)),
    ).sort("time", "request", "row")
    order = first_rows["run"].to_numpy().astype(np.intp)
    rows = reorder_runs(rows.drop("time", "request", strict=False), runs, order)
    sizes = _run_sizes(runs, order)
    numbers = first_rows["request"].rle_id().cast(pl.Int32)
    rows = rows.with_columns(time=first_rows["time"].to_numpy().repeat(sizes), request=numbers.to_numpy().repeat(sizes))
    return rows if "now" in given else rows.with_columns(now="time")


def request_names(first_rows: pl.DataFrame) -> pl.Series:
    """Name each request from its first row: by its request id, or else its user and time, or else the row's number."""
    names = [pl.col("request").cast(pl.String)] if "request" in first_rows else []
    if "user" in first_rows and "time" in first_rows:
        names.append(pl.concat_str("user", "time", separator=" "))
    return first_rows.select(pl.coalesce(*names, pl.col("row").cast(pl.String))).to_series()


def at_or_after(boundary: tuple[int, str]) -> pl.Expr:
    """Tell whether a request is the boundary's or a later one, in the order of the columns `time` and `name`."""
    time, name = boundary
    return (pl.col("time") > time) | ((pl.col("time") == time) & (pl.col("name") >= pl.lit(name)))
