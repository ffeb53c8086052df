"""Metrics of scores against labels. A metric is None where the rows cannot give it, as AUC with only one class."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.schema import Head


class Metrics(TypedDict):
    """One head's metrics on some rows."""

    rows: int
    auc: float | None
    gauc: float | None  # the mean of each user's AUC, weighted by their rows
    request_auc: float | None  # the mean of each request's AUC
    ndcg: float | None
    mrr: float | None
    log_loss: float | None
    rmse: float | None
    calibration: float | None  # the sum of the scores over the sum of the labels


def _group_aucs(rows: pl.DataFrame, group: str) -> pl.DataFrame:
    """Return the AUC and the size of each group that has both labels. Tied scores count half."""
    clicked = pl.col("label").cast(pl.Float64)
    positives, negatives = clicked.sum(), (1 - clicked).sum()
    wins = (pl.col("score").rank() * clicked).sum() - positives * (positives + 1) / 2
    groups = rows.group_by(group, maintain_order=True).agg(auc=wins / (positives * negatives), size=pl.len())
    return groups.filter(pl.col("auc").is_finite())


def _mean_auc(groups: pl.DataFrame, weighted: bool = False) -> float | None:
    return float(np.average(groups["auc"], weights=groups["size"] if weighted else None)) if len(groups) else None


def auc(labels: NDArray[Any], scores: NDArray[Any]) -> float | None:
    return _mean_auc(_group_aucs(pl.DataFrame({"label": labels, "score": scores}).with_columns(all=0), "all"))


def log_losses(labels: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.float64]:
    """Return each row's log loss."""
    chances = np.where(labels == 1, scores.astype(np.float64), 1 - scores.astype(np.float64))
    return np.asarray(-np.log(chances.clip(1e-7)))


def log_loss(labels: NDArray[Any], scores: NDArray[Any]) -> float:
    return float(log_losses(labels, scores).mean())


def losses(head: Head, labels: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.float64]:
    """Return each row's loss: squared error for a regression head, and otherwise log loss."""
    return np.square(scores - labels, dtype=np.float64) if head.regression else log_losses(labels, scores)


def quality(heads: Sequence[Head], labels: NDArray[Any], scores: NDArray[Any]) -> dict[str, float]:
    """Rate each head from 0.5 for chance to 1: by its AUC, or for a regression, by (1 + R²) / 2.

    `labels` and `scores` are [rows, heads], and an unknown label is NaN. A head whose labels never differ is left out.
    """
    found = {}
    for k, head in enumerate(heads):
        known = ~np.isnan(labels[:, k])
        actual, predicted = labels[known, k], scores[known, k]
        if not (len(actual) and actual.min() < actual.max()):
            continue
        if head.regression:
            unexplained = losses(head, actual, predicted).mean() / actual.var(dtype=np.float64)
            found[head.name] = float(1 - unexplained / 2)
        else:
            found[head.name] = auc(actual, predicted) or 0.0
    return found


def _ndcg_and_mrr(rows: pl.DataFrame) -> tuple[float | None, float | None]:
    """Average NDCG and MRR over the requests whose labels differ. Tied scores take their mean rank."""
    gain = pl.col("label").cast(pl.Float64).clip(0)
    rank = pl.col("score").rank(descending=True)
    ideal = gain.rank("ordinal", descending=True)
    lists = rows.group_by("request", maintain_order=True).agg(
        ndcg=(gain / (rank + 1).log(2)).sum() / (gain / (ideal + 1).log(2)).sum(),
        mrr=1 / rank.filter(gain == gain.max()).min(),
        differ=gain.min() < gain.max(),
    )
    ndcg, mrr = lists.filter("differ").select(pl.mean("ndcg", "mrr")).row(0)
    return ndcg, mrr


def measure(rows: pl.DataFrame, *, requests: bool, regression: bool = False) -> Metrics:
    """Compute the metrics of rows with `label`, `score`, `user` (0 if there is none), `request` and perhaps `weight`.

    `requests` says whether the rows are grouped into real requests. Only the loss and the calibration use the weights.
    """
    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    weights = rows["weight"].to_numpy() if "weight" in rows.schema else np.ones(len(rows))
    row_losses = losses(Head(regression=regression), labels, scores)
    loss = float(np.average(row_losses, weights=weights)) if weights.any() else None
    ndcg, mrr = _ndcg_and_mrr(rows) if requests else (None, None)
    binary = rows.clear() if regression else rows
    return Metrics(
        rows=len(rows),
        auc=None if regression else auc(labels, scores),
        gauc=_mean_auc(_group_aucs(binary.filter(pl.col("user") != 0), "user"), weighted=True),
        request_auc=_mean_auc(_group_aucs(binary, "request")) if requests else None,
        ndcg=ndcg,
        mrr=mrr,
        log_loss=None if regression else loss,
        rmse=loss**0.5 if regression and loss is not None else None,
        calibration=float(weights @ scores / clicks) if (clicks := weights @ labels) else None,
    )


def user_clusters(rows: pl.DataFrame) -> NDArray[Any]:
    """Group the rows whose labels are correlated: those of one user, or of one request where there is no user."""
    return np.where(rows["user"] != 0, rows["user"], -1 - rows["request"])


def auc_interval(
    labels: NDArray[Any], scores: NDArray[Any], clusters: NDArray[Any], base: NDArray[Any] | None = None
) -> tuple[float, float] | None:
    """Return the AUC's 95% confidence interval, by DeLong's method.

    With `base`, which are another model's scores of the same rows, the interval is that of the gain in AUC over them.
    The rows of a cluster, such as a user, are not taken to be independent.
    """
    if not 0 < labels.sum() < len(labels):
        return None
    area, influence = _influence(labels, scores)
    if base is not None:
        base_area, base_influence = _influence(labels, base)
        area -= base_area
        influence = influence - base_influence
    _, cluster_of_row = np.unique(clusters, return_inverse=True)
    margin = 1.96 * float(np.linalg.norm(np.bincount(cluster_of_row, influence)))
    return max(0.0 if base is None else -1.0, area - margin), min(1.0, area + margin)


def _influence(labels: NDArray[Any], scores: NDArray[Any]) -> tuple[float, NDArray[np.float64]]:
    """Return the AUC, and how much each row moves it."""
    area = auc(labels, scores) or 0.0
    clicked = labels == 1
    rows = pl.DataFrame({"label": labels, "score": scores})
    # For each row, this is how many rows of the other class have a lower score.
    beaten = rows.select(pl.col("score").rank() - pl.col("score").rank().over("label")).to_series().to_numpy()
    same_class = np.where(clicked, clicked.sum(), (~clicked).sum())
    other_class = len(labels) - same_class
    ordered_right = np.where(clicked, beaten, other_class - beaten) / other_class
    return area, (ordered_right - area) / same_class
