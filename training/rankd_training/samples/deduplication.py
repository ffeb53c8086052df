"""Deduplication and the frequency cap for the events in files, which match what the store does to live events.

Grouping every event of a large log would take too much memory. So each function first finds the few events that could
be affected, and applies its exact rule to those alone.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.clock import DAY
from rankd.ingest.frequency_cap import FREQUENCY_CAP
from rankd_training.io.columns import Index

_CHUNK_ROWS = 1_000_000


def deduplicate_clicks(clicks: pl.DataFrame) -> pl.DataFrame:
    """Keep the first of each click's copies. A click is identified by its request if it has one, or else by its time.

    A click without a request is also dropped if one with a request has the same user, item, time and type.
    """
    no_request = pl.col("request").is_null()
    identity = pl.struct("user", "item", "request", "type", pl.when(no_request).then("time"))
    is_kept = identity.is_first_distinct() & (~no_request | no_request.all().over("user", "item", "time", "type"))
    suspects = _rows_of_repeated_pairs(clicks)
    keep = np.ones(len(clicks), bool)
    keep[suspects] = clicks[suspects].select(is_kept).to_series()
    return clicks if keep.all() else clicks.filter(keep)


def _rows_of_repeated_pairs(clicks: pl.DataFrame) -> Index:
    """Return, in order, the rows that share their user and item with another row."""
    users, items = (clicks[kind].to_physical().to_numpy() for kind in ("user", "item"))
    pairs: NDArray[np.int64] = users.astype(np.int64) << 32 | items
    order: Index = np.argsort(pairs)
    same_as_previous: NDArray[np.bool_] = np.diff(pairs[order], prepend=-1, append=-1) == 0
    repeated: NDArray[np.bool_] = same_as_previous[1:] | same_as_previous[:-1]
    rows: Index = order[repeated]
    rows.sort()
    return rows


def within_frequency_cap(events: pl.DataFrame) -> pl.DataFrame:
    """Keep those events of one type that the frequency cap lets count, as `FrequencyCap` decides online.

    The cap is on one user's events for one item in one day. An anonymous user is identified by the request.
    """
    anonymous = pl.col("user").is_null()
    group = pl.struct("user", "item", pl.when(anonymous).then("request"), day=pl.col("time") // DAY)
    suspects = _rows_of_large_groups(events, group)
    capped = events[suspects].with_columns(place=suspects).filter(~anonymous | pl.col("request").is_not_null())
    excess = capped.sort("time", maintain_order=True).filter(pl.int_range(pl.len()).over(group) >= FREQUENCY_CAP)
    keep = np.ones(len(events), bool)
    keep[excess["place"].to_numpy()] = False
    return events.filter(keep) if len(excess) else events


def _rows_of_large_groups(events: pl.DataFrame, group: pl.Expr) -> Index:
    """Return the rows whose group may be over the cap. Groups are counted by hash, so collisions add a few more."""
    size = 2 * len(events) + 1
    slot = (group.hash() % size).cast(pl.UInt32)
    chunks: list[Index] = [part.select(slot).to_series().to_numpy() for part in events.iter_slices(_CHUNK_ROWS)]
    counts: NDArray[np.uint32] = np.zeros(size, np.uint32)
    for slots in chunks:
        np.add.at(counts, slots, np.uint32(1))
    is_large: list[NDArray[np.bool_]] = [np.zeros(0, np.bool_)]
    is_large += [counts[slots] > FREQUENCY_CAP for slots in chunks]
    mask: NDArray[np.bool_] = np.concatenate(is_large)
    return np.flatnonzero(mask)
