"""Negative sampling, for logs that hold only clicks."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd_training.io.columns import Index

_POOL_CLICKS = 5000  # negatives are drawn from the items of this many recent clicks
_REFRESH_CLICKS = 50  # the pool is brought up to date after this many clicks
_TRIES = 8


def with_negatives(rows: pl.DataFrame, timed: bool, count: int) -> pl.DataFrame:
    """Append up to `count` negatives for each click. Each copies its click's row, with another item and labels of 0.

    The new column `counted` is the item whose counters a row reads. A click on an item that could not have been drawn
    reads those of one of its negatives. Its own would give the label away, and the model would learn that whatever
    nobody has clicked lately is sure to be clicked.
    """
    items: Index = rows["item"].to_numpy()
    requests: Index = rows["request"].to_numpy().astype(np.intp)
    drawn, in_pool = draw(items, requests, count, timed, np.random.default_rng(0))
    negatives = rows[np.arange(len(rows)).repeat(count)]
    negatives = negatives.with_columns(item=drawn.ravel().astype(np.int32), label=pl.lit(0, pl.Int8))
    negatives = negatives.filter(pl.col("item") != 0).with_columns(drawn=True, counted="item")
    negatives = negatives.with_columns(pl.selectors.starts_with("label.") * 0)
    first_negative: Index = drawn[:, 0]
    reads_own: NDArray[np.bool_] = in_pool | (first_negative == 0)
    counted: Index = np.where(reads_own, items, first_negative)
    return pl.concat([rows.with_columns(counted=counted), negatives], how="vertical_relaxed")


def draw(
    items: Index, requests: Index, count: int, timed: bool, random: np.random.Generator
) -> tuple[Index, NDArray[np.bool_]]:
    """Draw `count` negative items for each click, half of them uniformly and half by popularity.

    If `timed`, the clicks are in time order, and each draws from the recent clicks before it. Otherwise each draws from
    all. Return the items as [clicks, count], with 0 where every try gave an item that the same request clicked. Also
    return whether each click's own item was in the pool that it drew from.
    """
    drawn = np.zeros((len(items), count), np.intp)
    in_pool = np.zeros(len(items), bool)
    stride = int(items.max(initial=0)) + 1  # a request and an item are packed into one number
    clicked_pairs: Index = np.unique(requests * stride + items)
    step = _REFRESH_CLICKS if timed else max(1, len(items))
    for start in range(0, len(items), step):
        block = slice(start, start + step)
        # The first clicks have none before them, so they draw from each other.
        pool: Index = items[max(0, start - _POOL_CLICKS) : start] if timed and start else items[block]
        distinct_pool: Index = np.unique(pool)
        in_pool[block] = np.isin(items[block], distinct_pool)
        out = drawn[block]
        uniformly: NDArray[np.bool_] = (np.arange(len(out))[:, None] + np.arange(count)) % 2 == 0
        # All tries are drawn now, click by click, so that no click's negatives depend on the clicks after it.
        fractions = random.random((*out.shape, _TRIES))
        for attempt in range(_TRIES):
            fraction = fractions[:, :, attempt]
            proposed: Index = np.where(uniformly, _pick(distinct_pool, fraction), _pick(pool, fraction))
            pairs: Index = requests[block, None] * stride + proposed
            not_clicked: NDArray[np.bool_] = clicked_pairs.take(clicked_pairs.searchsorted(pairs), mode="clip") != pairs
            np.copyto(out, proposed, where=not_clicked & (out == 0))
            if out.all():
                break
    return drawn, in_pool


def _pick(pool: Index, fractions: NDArray[np.float64]) -> Index:
    """Return the item that lies each fraction of the way through the pool."""
    places: Index = (fractions * len(pool)).astype(np.intp)
    return pool[places]
