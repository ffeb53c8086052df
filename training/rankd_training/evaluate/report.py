"""The test table: all rows, those of unknown users and of unknown items, and the popularity baseline."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd_training.data.samples import Samples
from rankd_training.data.splits import Split
from rankd_training.evaluate.metrics import Metrics, measure

_PRIOR_ROWS = 10
_KINDS = "user", "item"


def report(samples: Samples, split: Split, scores: NDArray[np.float32]) -> dict[str, Metrics]:
    """Unknown means: in no training row."""
    train = samples.rows[samples.rows_of(split.train)]
    test = samples.rows[samples.rows_of(split.test)].with_columns(score=scores)
    slices = {"all": test}
    for kind in _KINDS:
        if samples.column(kind).any():
            slices[f"unknown_{kind}s"] = test.join(train.filter(pl.col(kind) != 0), kind, "anti", maintain_order="left")
    slices["popularity"] = test.with_columns(score=_click_rates(train, len(samples.item_ids))[test["item"].to_numpy()])
    return {name: measure(rows, requests=samples.has_requests) for name, rows in slices.items()}


def replay_report(samples: Samples, scores: NDArray[np.float32], every: int, since: int | None) -> dict[str, Metrics]:
    """Of the rows whose score is not NaN. New means: in no row of an earlier period.

    The baseline is each item's click rate in the periods before.
    """
    rows = samples.rows.with_columns(score=scores, period=pl.col("time") // every)
    earlier = {"clicks": pl.col("label").sum(), "shown": pl.len()}
    seen = rows.group_by("item", "period").agg(**earlier).sort("period")
    seen = seen.with_columns((pl.col(name).cum_sum() - pl.col(name)).over("item") for name in earlier)
    rows = rows.join(seen, ["item", "period"], maintain_order="left")
    rows = rows.with_columns(
        (pl.col("period") == pl.col("period").min().over(kind)).alias(f"new_{kind}s") for kind in _KINDS
    )
    rows = rows.filter(pl.col("score").is_not_nan(), since is None or pl.col("time") >= since)
    slices = {"all": rows} | {
        f"new_{kind}s": rows.filter(f"new_{kind}s") for kind in _KINDS if samples.column(kind).any()
    }
    rate = (pl.col("clicks") + _PRIOR_ROWS * pl.col("label").mean()) / (pl.col("shown") + _PRIOR_ROWS)
    slices["popularity"] = rows.with_columns(score=rate)
    return {name: measure(part, requests=samples.has_requests) for name, part in slices.items()}


def _click_rates(train: pl.DataFrame, items: int) -> NDArray[np.float64]:
    """Each item's rate in the training rows, pulled towards the overall rate."""
    item, label = train["item"].to_numpy(), train["label"].to_numpy()
    clicks, shown = np.bincount(item, label, items), np.bincount(item, minlength=items)
    return np.asarray((clicks + _PRIOR_ROWS * label.mean()) / (shown + _PRIOR_ROWS))
