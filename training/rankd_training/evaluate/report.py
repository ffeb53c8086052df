"""The test table: all rows, those of unknown users and of unknown items, and the popularity baseline."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd_training.data.samples import Samples
from rankd_training.data.splits import Split
from rankd_training.evaluate.metrics import Metrics, measure

_PRIOR_ROWS = 10


def report(samples: Samples, split: Split, scores: NDArray[np.float32]) -> dict[str, Metrics]:
    """Unknown means: in no training row."""
    train = samples.rows[samples.rows_of(split.train)]
    test = samples.rows[samples.rows_of(split.test)].with_columns(score=scores)
    slices = {"all": test}
    for kind in ("user", "item"):
        if samples.column(kind).any():
            slices[f"unknown_{kind}s"] = test.join(train.filter(pl.col(kind) != 0), kind, "anti", maintain_order="left")
    slices["popularity"] = test.with_columns(score=_click_rates(train, len(samples.item_ids))[test["item"].to_numpy()])
    return {name: measure(rows, requests=samples.has_requests) for name, rows in slices.items()}


def _click_rates(train: pl.DataFrame, items: int) -> NDArray[np.float64]:
    """Each item's rate in the training rows, pulled towards the overall rate."""
    item, label = train["item"].to_numpy(), train["label"].to_numpy()
    clicks, shown = np.bincount(item, label, items), np.bincount(item, minlength=items)
    return np.asarray((clicks + _PRIOR_ROWS * label.mean()) / (shown + _PRIOR_ROWS))
