"""The test table: all rows, those of unknown users and of unknown items, the popularity baseline, and further heads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd_training.evaluate.metrics import Metrics, measure
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples
from rankd_training.samples.splits import DataSplit

_PRIOR_ROWS, _PARTS = 10, 8
_KINDS = "user", "item"
_SEEN = {"clicks": pl.col("label").sum(), "shown": pl.len()}


class ModelResults(NamedTuple):
    """One model's results."""

    name: str
    rows: pl.DataFrame  # scored, with `id`, the item's
    regression: bool
    timed: bool
    slices: Mapping[str, Metrics]
    epochs: Sequence[Mapping[str, Any]] = ()
    importance: Mapping[str, float] = {}


def scored(samples: Samples, rows: Index, heads: NDArray[np.float32], head: int = 0) -> pl.DataFrame:
    """Those of the rows that have this head's label, with it as `label` and its prediction as `score`."""
    frame = samples.rows[rows].with_columns(label=samples.targets[rows, head], score=heads[:, head])
    return frame.filter(pl.col("label").is_not_nan())


def measure_head(samples: Samples, rows: pl.DataFrame, head: int = 0) -> Metrics:
    return measure(rows, requests=samples.has_requests, regression=samples.heads[head].regression)


def measure_heads(samples: Samples, rows: Index, heads: NDArray[np.float32]) -> dict[str, Metrics]:
    """`all` for the main one, and `label.<name>` for each further one."""
    names = ["all", *(f"label.{head.name}" for head in samples.heads[1:])]
    return {name: measure_head(samples, scored(samples, rows, heads, k), k) for k, name in enumerate(names)}


def report(samples: Samples, split: DataSplit, heads: NDArray[np.float32]) -> dict[str, Metrics]:
    """Unknown means: in no training row."""
    test, slices = scored(samples, rows := samples.rows_of(split.test), heads), {}
    for kind in _KINDS:
        owners, own = samples.column(kind), test[kind].to_numpy()
        shown, clicks = np.zeros((2, owners.max() + 1))
        for learned in map(samples.rows_of, np.array_split(split.train, _PARTS)):
            shown += np.bincount(owners[learned], minlength=len(shown))
            clicks += np.bincount(owners[learned], samples.targets[learned, 0], len(shown))
        if len(shown) > 1:
            slices[f"unknown_{kind}s"] = test.filter((shown[own] == 0) | (own == 0))
    seen = test.with_columns(shown=shown[own], clicks=clicks[own])
    slices["popularity"] = seen.with_columns(score=_popularity(pl.lit(clicks.sum() / shown.sum())))
    return measure_heads(samples, rows, heads) | {name: measure_head(samples, part) for name, part in slices.items()}


def replay_report(samples: Samples, heads: NDArray[np.float32], every: int, since: int | None) -> dict[str, Metrics]:
    """Of the rows whose score is not NaN. New means: in no row of an earlier period.

    The baseline is each item's click rate in the periods before.
    """
    rows = scored(samples, np.arange(len(heads)), heads).with_columns(period=pl.col("time") // every)
    seen = rows.group_by("item", "period").agg(**_SEEN).sort("period")
    seen = seen.with_columns((pl.col(name).cum_sum() - pl.col(name)).over("item") for name in _SEEN)
    rows = rows.join(seen, ["item", "period"], maintain_order="left")
    rows = rows.with_columns(
        (pl.col("period") == pl.col("period").min().over(kind)).alias(f"new_{kind}s") for kind in _KINDS
    )
    rows = rows[wanted := np.flatnonzero(~np.isnan(heads[:, 0]) & (since is None or samples.column("time") >= since))]
    slices = {f"new_{kind}s": rows.filter(f"new_{kind}s") for kind in _KINDS if samples.column(kind).any()}
    slices["popularity"] = rows.with_columns(score=_popularity(pl.col("label").mean()))
    found = {name: measure_head(samples, part) for name, part in slices.items()}
    return measure_heads(samples, wanted, heads[wanted]) | found


def _popularity(overall: pl.Expr) -> pl.Expr:
    """Each item's mean label, pulled towards the overall one."""
    return (pl.col("clicks").fill_null(0) + _PRIOR_ROWS * overall) / (pl.col("shown").fill_null(0) + _PRIOR_ROWS)
