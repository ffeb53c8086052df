"""Histories, in batch: the latest clicks by their senders' times, among those that had arrived."""

from bisect import insort
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.store.history import ITEM_END
from rankd.store.records import Kind
from rankd_training.io.columns import Index, codes
from rankd_training.samples.point_in_time import ALWAYS, Timeline, Times


class BatchHistories(NamedTuple):
    """Clicks by when they arrived.

    A request's owner is its user, as long as clicks arrive in their order. Otherwise, and where the request brings its
    own history, it is one that is made for that history.
    """

    entries: Timeline  # of indices into the next two
    items: Index
    times: Times  # the senders'; 0 in a request's own history
    owners: Index  # of each request
    asked: Times  # the same

    def recent(self, requests: Index, length: int) -> tuple[Index, Times, NDArray[np.bool_]]:
        """[n, T], newest first: items, their times, and false for padding."""
        entries, mask = self.entries.recent(self.owners[requests], self.asked[requests], length)
        return self.items[entries], self.times[entries], mask

    def lengths(self, requests: Index) -> Index:
        start, end = self.entries.span(self.owners[requests], self.asked[requests])
        return end - start


def histories(clicks: pl.DataFrame, ids: dict[Kind, pl.Series], requests: pl.DataFrame, length: int) -> BatchHistories:
    """For requests with a user, a time and perhaps a history."""
    clicks = clicks.select("time", "arrival", **{kind: codes(clicks[kind], ids[kind]) for kind in ids})
    spelling = (ids["item"] + ITEM_END).rank("ordinal").gather(clicks["item"])
    clicks = clicks.sort("time", pl.lit(spelling)).with_row_index("place", 1)  # as the stores order them
    items, times = (np.append(np.int64(0), clicks[name]) for name in ("item", "time"))
    clicks = clicks.sort("arrival", "place")
    owners, made = requests["user"].to_numpy().astype(np.intp), _out_of_order(clicks, requests, length)
    if "history" in requests.schema:
        entry = {key: len(items) + k for k, key in enumerate(ids["item"])}
        items, times = np.append(items, np.arange(len(entry))), np.pad(times, (0, len(entry)))
        for row, keys in requests.with_row_index("asking").drop_nulls("history").select("asking", "history").rows():
            made[row] = [entry[key] for key in reversed(keys[:length])]
    owners[list(made)] = extra = len(ids["user"]) + np.arange(len(made))
    entries = np.array([place for history in made.values() for place in history], np.intp)
    timeline = Timeline(
        np.append(clicks["user"], extra.repeat(list(map(len, made.values())) or 0)),
        np.append(clicks["arrival"], np.full(len(entries), ALWAYS)),
        np.append(clicks["place"], entries),
    )
    return BatchHistories(timeline, items, times, owners, requests["time"].to_numpy())


def _out_of_order(clicks: pl.DataFrame, requests: pl.DataFrame, length: int) -> dict[int, list[int]]:
    """The history, oldest first, of each request by a user whose clicks arrived out of order."""
    users = clicks.filter(pl.col("place") < pl.col("place").cum_max().over("user")).select("user").unique()
    asks = requests.with_row_index("asking").join(users, "user").select("user", "asking", arrival="time")
    steps = pl.concat([asks, clicks.join(users, "user", "semi").select("user", "arrival", "place")], how="diagonal")
    found: dict[int, list[int]] = {}
    kept: dict[int, list[int]] = {}
    for user, row, _, place in steps.sort("arrival", maintain_order=True).iter_rows():
        history = kept.setdefault(user, [])
        if row is None:
            insort(history, place)
            del history[:-length]
        else:
            found[row] = history.copy()
    return found
