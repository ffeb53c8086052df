"""The batch driver of users' histories: it finds the history that each past request would have been served.

A history holds the latest clicks by their senders' times, among those that had arrived before the request.
"""

from bisect import insort
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.schema import IMPRESSION, MAX_HISTORY, MAX_IMPRESSIONS
from rankd.store.history import ITEM_END
from rankd.store.records import RecordKind
from rankd_training.io.columns import Index, codes
from rankd_training.samples.point_in_time import ALWAYS, Timeline, Times

# How many entries a store keeps in the history of a row's `type`, as `rankd.store.history.history_limit` says.
HISTORY_LIMIT = pl.when(pl.col("type") == IMPRESSION).then(MAX_IMPRESSIONS).otherwise(MAX_HISTORY)


class BatchHistories(NamedTuple):
    """Every request's history for one event type, kept as a timeline of clicks by their arrival.

    A request normally reads the clicks of its user, who is then its owner in the timeline. If that user's clicks
    arrived out of order, or the request brought its own history, it gets an owner of its own that holds that history.
    """

    entries: Timeline  # its values are indices into `items` and `times`
    items: Index
    times: Times  # the senders' times, or 0 in a history that a request brought
    owners: Index  # each request's owner in `entries`
    request_times: Times

    def recent(self, requests: Index, length: int) -> tuple[Index, Times, NDArray[np.bool_]]:
        """Return the requests' histories as [B, T], newest first: items, times, and a mask that is false in padding."""
        entries, mask = self.entries.recent(self.owners[requests], self.request_times[requests], length)
        return self.items[entries], self.times[entries], mask

    def lengths(self, requests: Index) -> Index:
        """Count the clicks that each request can see, before its history is cut to the model's length."""
        start, end = self.entries.span(self.owners[requests], self.request_times[requests])
        return end - start


def build_histories(
    clicks: pl.DataFrame, ids: dict[RecordKind, pl.Series], requests: pl.DataFrame, length: int
) -> BatchHistories:
    """Index the clicks for `requests`, which have the columns `user`, `time` and perhaps their own `history`."""
    clicks = clicks.select("time", "arrival", **{kind: codes(clicks[kind], ids[kind]) for kind in ids})
    # The stores order a history by time and then by the item's id. Place 0 is kept for padding.
    id_order = (ids["item"] + ITEM_END).rank("ordinal").gather(clicks["item"])
    clicks = clicks.sort("time", pl.lit(id_order)).with_row_index("place", 1)
    items: Index = np.append(np.int64(0), clicks["item"])
    times: Times = np.append(np.int64(0), clicks["time"])
    clicks = clicks.sort("arrival", "place")
    owners = requests["user"].to_numpy().astype(np.intp)
    explicit = _out_of_order_histories(clicks, requests, length)
    if "history" in requests.schema:
        place_of_item = {key: len(items) + k for k, key in enumerate(ids["item"])}
        every_item: Index = np.arange(len(place_of_item))
        items = np.append(items, every_item)
        times = np.pad(times, (0, len(place_of_item)))
        brought = requests.with_row_index("asking").drop_nulls("history").select("asking", "history")
        for row, keys in brought.rows():
            explicit[row] = [place_of_item[key] for key in reversed(keys[:length])]
    new_owners: Index = len(ids["user"]) + np.arange(len(explicit))
    owners[list(explicit)] = new_owners
    places = np.array([place for history in explicit.values() for place in history], np.intp)
    lengths = np.array([len(history) for history in explicit.values()], np.intp)
    timeline = Timeline(
        np.append(clicks["user"], new_owners.repeat(lengths)),
        np.append(clicks["arrival"], np.full(len(places), ALWAYS)),
        np.append(clicks["place"], places),
    )
    return BatchHistories(timeline, items, times, owners, requests["time"].to_numpy())


def _out_of_order_histories(clicks: pl.DataFrame, requests: pl.DataFrame, length: int) -> dict[int, list[int]]:
    """Replay the users whose clicks arrived out of order. Return each of their requests' histories, oldest first."""
    users = clicks.filter(pl.col("place") < pl.col("place").cum_max().over("user")).select("user").unique()
    reads = requests.with_row_index("asking").join(users, "user").select("user", "asking", arrival="time")
    # Reads come first, so that a request does not see a click that arrived in its own moment.
    steps = pl.concat([reads, clicks.join(users, "user", "semi").select("user", "arrival", "place")], how="diagonal")
    by_request: dict[int, list[int]] = {}
    by_user: dict[int, list[int]] = {}
    for user, request, _, place in steps.sort("arrival", maintain_order=True).iter_rows():
        history = by_user.setdefault(user, [])
        if request is None:
            insort(history, place)
            del history[:-length]
        else:
            by_request[request] = history.copy()
    return by_request
