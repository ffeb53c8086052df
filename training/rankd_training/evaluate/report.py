"""The table of test results, by slice.

The slices are all rows, each auxiliary head, the cold-start rows of users and of items, and a popularity baseline.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd_training.evaluate.metrics import Metrics, measure
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples
from rankd_training.samples.splits import DataSplit

_PRIOR_ROWS = 10  # the weight of the overall click rate in an item's popularity
_PARTS = 8  # the training rows are counted in this many parts, to save memory
_KINDS = "user", "item"
_ITEM_TOTALS = {"clicks": pl.col("label").sum(), "shown": pl.len()}


class ModelResults(NamedTuple):
    """What the HTML report shows of one model."""

    name: str
    rows: pl.DataFrame  # the scored rows, with the item's id in `id`
    regression: bool
    timed: bool  # whether the rows have real times
    slices: Mapping[str, Metrics]
    epochs: Sequence[Mapping[str, Any]] = ()
    importance: Mapping[str, float] = {}


def rows_with_scores(samples: Samples, rows: Index, heads: NDArray[np.float32], head: int = 0) -> pl.DataFrame:
    """Return the rows whose label for one head is known, with it as `label` and the head's prediction as `score`."""
    frame = samples.rows[rows].with_columns(label=samples.targets[rows, head], score=heads[:, head])
    return frame.filter(pl.col("label").is_not_nan())


def measure_head(samples: Samples, rows: pl.DataFrame, head: int = 0) -> Metrics:
    """Compute one head's metrics from what `rows_with_scores` returned for it."""
    return measure(rows, requests=samples.has_requests, regression=samples.heads[head].regression)


def measure_heads(samples: Samples, rows: Index, heads: NDArray[np.float32]) -> dict[str, Metrics]:
    """Compute every head's metrics: the main one's under `all`, and each auxiliary one's under `label.<name>`."""
    names = ["all", *(f"label.{head.name}" for head in samples.heads[1:])]
    return {name: measure_head(samples, rows_with_scores(samples, rows, heads, k), k) for k, name in enumerate(names)}


def report(samples: Samples, split: DataSplit, heads: NDArray[np.float32]) -> dict[str, Metrics]:
    """Measure the predictions for a split's test rows. A user or an item is unknown if no training row has it."""
    rows = samples.rows_of(split.test)
    test = rows_with_scores(samples, rows, heads)
    totals = {kind: _training_totals(samples, split, kind) for kind in _KINDS}
    slices = {}
    for kind, (shown, _) in totals.items():
        if len(shown) > 1:  # Code 0 stands for a missing id, so some row has a real one.
            codes = test[kind].to_numpy()
            slices[f"unknown_{kind}s"] = test.filter((shown[codes] == 0) | (codes == 0))
    shown, clicks = totals["item"]
    items = test["item"].to_numpy()
    with_totals = test.with_columns(shown=shown[items], clicks=clicks[items])
    slices["popularity"] = with_totals.with_columns(score=_popularity(pl.lit(clicks.sum() / shown.sum())))
    return measure_heads(samples, rows, heads) | {name: measure_head(samples, part) for name, part in slices.items()}


def _training_totals(samples: Samples, split: DataSplit, kind: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Count each user's or each item's training rows, and sum their main label."""
    codes = samples.column(kind)
    shown, clicks = np.zeros((2, codes.max() + 1))
    for rows in map(samples.rows_of, np.array_split(split.train, _PARTS)):
        shown += np.bincount(codes[rows], minlength=len(shown))
        clicks += np.bincount(codes[rows], samples.targets[rows, 0], len(shown))
    return shown, clicks


def replay_report(samples: Samples, heads: NDArray[np.float32], every: int, since: int | None) -> dict[str, Metrics]:
    """Measure a replay with periods `every` long, on the rows from `since` on whose score is not NaN.

    A user or an item is new if no earlier period has it. The baseline is each item's click rate in the earlier periods.
    """
    rows = rows_with_scores(samples, np.arange(len(heads)), heads).with_columns(period=pl.col("time") // every)
    totals = rows.group_by("item", "period").agg(**_ITEM_TOTALS).sort("period")
    earlier = totals.with_columns((pl.col(name).cum_sum() - pl.col(name)).over("item") for name in _ITEM_TOTALS)
    rows = rows.join(earlier, ["item", "period"], maintain_order="left")
    rows = rows.with_columns(
        (pl.col("period") == pl.col("period").min().over(kind)).alias(f"new_{kind}s") for kind in _KINDS
    )
    wanted = np.flatnonzero(~np.isnan(heads[:, 0]) & (since is None or samples.column("time") >= since))
    rows = rows[wanted]
    slices = {f"new_{kind}s": rows.filter(f"new_{kind}s") for kind in _KINDS if samples.column(kind).any()}
    slices["popularity"] = rows.with_columns(score=_popularity(pl.col("label").mean()))
    found = {name: measure_head(samples, part) for name, part in slices.items()}
    return measure_heads(samples, wanted, heads[wanted]) | found


def _popularity(overall: pl.Expr) -> pl.Expr:
    """Score each item by its mean label, smoothed towards the overall mean."""
    return (pl.col("clicks").fill_null(0) + _PRIOR_ROWS * overall) / (pl.col("shown").fill_null(0) + _PRIOR_ROWS)
