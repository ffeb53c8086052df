"""Histories, in batch: the latest clicks by their senders' times, among those that had arrived."""

from bisect import insort

import numpy as np
import polars as pl

from rankd.store.history import ITEM_END
from rankd.store.records import Kind
from rankd_training.data.columns import Index
from rankd_training.data.facts import codes
from rankd_training.data.timeline import ALWAYS, Timeline


def histories(
    clicks: pl.DataFrame, ids: dict[Kind, pl.Series], requests: pl.DataFrame, length: int
) -> tuple[Timeline, Index]:
    """A timeline of clicked items, and its owner for each request, which has a user, a time and perhaps a history.

    The owner is the user, as long as clicks arrive in their order. Otherwise, and where the request brings its own
    history, it is one that is made for that history.
    """
    clicks = clicks.sort("time", pl.col("item") + ITEM_END).with_row_index("place")  # as the stores order them
    clicks = clicks.with_columns(**{kind: codes(clicks[kind], ids[kind]) for kind in ids}).sort("arrival", "place")
    owners, made = requests["user"].to_numpy().astype(np.intp), _out_of_order(clicks, requests, length)
    if "history" in requests.schema:
        given = requests.with_row_index("request_row").drop_nulls("history")
        number = {key: k for k, key in enumerate(ids["item"])} if len(given) else {}
        for row, keys in given.select("request_row", "history").iter_rows():
            made[row] = [number[key] for key in reversed(keys[:length])]
    owners[list(made)] = extra = len(ids["user"]) + np.arange(len(made))
    items = np.array([item for history in made.values() for item in history], np.intp)
    timeline = Timeline(
        np.append(clicks["user"], extra.repeat(list(map(len, made.values())) or 0)),
        np.append(clicks["arrival"], np.full(len(items), ALWAYS)),
        np.append(clicks["item"], items),
    )
    return timeline, owners


def _out_of_order(clicks: pl.DataFrame, requests: pl.DataFrame, length: int) -> dict[int, list[int]]:
    """The history, oldest first, of each request by a user whose clicks arrived out of order."""
    users = clicks.filter(pl.col("place") < pl.col("place").cum_max().over("user")).select("user").unique()
    asks = requests.with_row_index("row_asking").join(users, "user").select("user", "row_asking", arrival="time")
    steps = pl.concat(
        [asks, clicks.join(users, "user", "semi").select("user", "arrival", "place", "item")], how="diagonal"
    )
    found: dict[int, list[int]] = {}
    kept: dict[int, list[tuple[int, int]]] = {}
    for user, row, _, place, item in steps.sort("arrival", maintain_order=True).iter_rows():
        history = kept.setdefault(user, [])
        if row is None:
            insort(history, (place, item))
            del history[:-length]
        else:
            found[row] = [item for _, item in history]
    return found
