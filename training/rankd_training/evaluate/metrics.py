"""Measures of scores against labels. One that the rows cannot give is None."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.schema import Head


class Metrics(TypedDict):
    rows: int
    auc: float | None
    gauc: float | None
    request_auc: float | None
    ndcg: float | None
    mrr: float | None
    log_loss: float | None
    rmse: float | None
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


def log_loss(labels: NDArray[Any], scores: NDArray[Any]) -> float:
    return float(log_losses(labels, scores).mean())


def losses(head: Head, labels: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.float64]:
    return np.square(scores - labels, dtype=np.float64) if head.regression else log_losses(labels, scores)


def quality(heads: Sequence[Head], labels: NDArray[Any], scores: NDArray[Any]) -> dict[str, float]:
    """For each head of [rows, H] that can be judged, from 0.5 for chance to 1: its AUC, or (1 + R²) / 2."""
    found = {}
    for k, head in enumerate(heads):
        own, predicted = (x[~np.isnan(labels[:, k]), k] for x in (labels, scores))
        if len(own) and own.min() < own.max():
            error = losses(head, own, predicted).mean() / own.var(dtype=np.float64)
            found[head.name] = float(1 - error / 2) if head.regression else auc(own, predicted) or 0.0
    return found


def _list_measures(rows: pl.DataFrame) -> tuple[float | None, float | None]:
    """NDCG and MRR, over the requests whose labels differ. Tied scores take their mean rank."""
    gain = pl.col("label").cast(pl.Float64).clip(0)
    rank, ideal = pl.col("score").rank(descending=True), gain.rank("ordinal", descending=True)
    lists = rows.group_by("request", maintain_order=True).agg(
        ndcg=(gain / (rank + 1).log(2)).sum() / (gain / (ideal + 1).log(2)).sum(),
        mrr=1 / rank.filter(gain == gain.max()).min(),
        differ=gain.min() < gain.max(),
    )
    ndcg, mrr = lists.filter("differ").select(pl.mean("ndcg", "mrr")).row(0)
    return ndcg, mrr


def measure(rows: pl.DataFrame, *, requests: bool, regression: bool = False) -> Metrics:
    """Of rows with label, score, user (0 if there is none), request and perhaps weight."""
    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    weights = rows["weight"].to_numpy() if "weight" in rows.schema else np.ones(len(rows))
    loss = (
        float(np.average(losses(Head(regression=regression), labels, scores), None, weights)) if weights.any() else None
    )
    ndcg, mrr = _list_measures(rows) if requests else (None, None)
    binary = rows.clear() if regression else rows
    return Metrics(
        rows=len(rows),
        auc=None if regression else auc(labels, scores),
        gauc=_mean(_group_aucs(binary.filter(pl.col("user") != 0), "user"), weighted=True),
        request_auc=_mean(_group_aucs(binary, "request")) if requests else None,
        ndcg=ndcg,
        mrr=mrr,
        log_loss=None if regression else loss,
        rmse=loss**0.5 if regression and loss is not None else None,
        calibration=float(weights @ scores / clicks) if (clicks := weights @ labels) else None,
    )


def auc_interval(
    labels: NDArray[Any], scores: NDArray[Any], clusters: NDArray[Any], base: NDArray[Any] | None = None
) -> tuple[float, float] | None:
    """95%, by DeLong's method; with `base`, of the gain over those scores of the same rows.

    The rows of a cluster, such as a user, are not taken to be independent.
    """
    if not 0 < labels.sum() < len(labels):
        return None
    area, influence = _influence(labels, scores)
    if base is not None:
        other, theirs = _influence(labels, base)
        area, influence = area - other, influence - theirs
    margin = 1.96 * float(np.linalg.norm(np.bincount(np.unique(clusters, return_inverse=True)[1], influence)))
    return max(0.0 if base is None else -1.0, area - margin), min(1.0, area + margin)


def _influence(labels: NDArray[Any], scores: NDArray[Any]) -> tuple[float, NDArray[np.float64]]:
    """The AUC, and how much each row moves it."""
    rows, clicked, area = pl.DataFrame({"label": labels, "score": scores}), labels == 1, auc(labels, scores) or 0.0
    beaten = rows.select(pl.col("score").rank() - pl.col("score").rank().over("label")).to_series().to_numpy()
    own, others = np.where(clicked, clicked.sum(), (~clicked).sum()), np.where(clicked, (~clicked).sum(), clicked.sum())
    return area, (np.where(clicked, beaten, others - beaten) / others - area) / own
