"""AUC, GAUC, request AUC, log loss and calibration. A measure that the rows cannot give is None."""

from typing import Any, TypedDict

import numpy as np
import polars as pl
from numpy.typing import NDArray


class Metrics(TypedDict):
    rows: int
    auc: float | None
    gauc: float | None
    request_auc: float | None
    log_loss: float | None
    calibration: float | None


def _group_aucs(rows: pl.DataFrame, group: str) -> pl.DataFrame:
    """The AUC and the size of each group that has both labels. Tied scores count half."""
    clicked = pl.col("label").cast(pl.Float64)
    positives, negatives = clicked.sum(), (1 - clicked).sum()
    wins = (pl.col("score").rank() * clicked).sum() - positives * (positives + 1) / 2
    groups = rows.group_by(group, maintain_order=True).agg(auc=wins / (positives * negatives), size=pl.len())
    return groups.filter(pl.col("auc").is_finite())


def _mean(groups: pl.DataFrame, weighted: bool = False) -> float | None:
    return float(np.average(groups["auc"], weights=groups["size"] if weighted else None)) if len(groups) else None


def auc(labels: NDArray[Any], scores: NDArray[Any]) -> float | None:
    return _mean(_group_aucs(pl.DataFrame({"label": labels, "score": scores}).with_columns(all=0), "all"))


def log_losses(labels: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.float64]:
    chances = np.where(labels == 1, scores.astype(np.float64), 1 - scores.astype(np.float64))
    return np.asarray(-np.log(chances.clip(1e-7)))


def log_loss(labels: NDArray[Any], scores: NDArray[Any], weights: NDArray[Any] | None = None) -> float:
    return float(np.average(log_losses(labels, scores), weights=weights))


def measure(rows: pl.DataFrame, *, requests: bool) -> Metrics:
    """Of rows with label, score, user (0 if there is none), request and perhaps weight."""
    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    weights = rows["weight"].to_numpy() if "weight" in rows.schema else np.ones(len(rows))
    return Metrics(
        rows=len(rows),
        auc=auc(labels, scores),
        gauc=_mean(_group_aucs(rows.filter(pl.col("user") != 0), "user"), weighted=True),
        request_auc=_mean(_group_aucs(rows, "request")) if requests else None,
        log_loss=log_loss(labels, scores, weights) if weights.any() else None,
        calibration=float(weights @ scores / clicks) if (clicks := weights @ labels) else None,
    )


def auc_interval(labels: NDArray[Any], scores: NDArray[Any], clusters: NDArray[Any]) -> tuple[float, float] | None:
    """95%, by DeLong's method. The rows of a cluster, such as a user, are not taken to be independent."""
    if (area := auc(labels, scores)) is None:
        return None
    rows, clicked = pl.DataFrame({"label": labels, "score": scores}), labels == 1
    beaten = rows.select(pl.col("score").rank() - pl.col("score").rank().over("label")).to_series().to_numpy()
    own, others = np.where(clicked, clicked.sum(), (~clicked).sum()), np.where(clicked, (~clicked).sum(), clicked.sum())
    influence = (np.where(clicked, beaten, others - beaten) / others - area) / own
    margin = 1.96 * float(np.linalg.norm(np.bincount(np.unique(clusters, return_inverse=True)[1], influence)))
    return max(0.0, area - margin), min(1.0, area + margin)
