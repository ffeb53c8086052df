"""Attribution: which events make rows, and which row each other event labels. Files and the journal both use it.

Every frame has one row for each item of an event, with the columns `request`, `person`, `item` and `sent`, which is
the sender's time. Events also have a `value`. In the journal, events have `at`, their arrival, and rows have `ranked`.
"""

from typing import Literal

import polars as pl

from rankd.clock import MINUTE
from rankd.features.schema import CLICK
from rankd.store.event_types import BELOW_THRESHOLD, EventTypes

OVERTAKING = MINUTE  # how far an event's time may be ahead of its impression's, where no request joins them
LABELS_ITS_ROW = pl.col("outcome").is_in(["joined", "early"])
AMOUNT = pl.col("value").fill_null(1).clip(-1e15, 1e15)  # its square must fit a float32


def role(types: EventTypes) -> pl.Expr:
    """`EventTypes.role` of the columns `type` and `value`."""
    found = pl.col("type").replace(types.roles) if types.roles else pl.col("type")
    if types.threshold is None:
        return found
    return pl.when(found == CLICK, pl.col("value") < types.threshold).then(pl.lit(BELOW_THRESHOLD)).otherwise(found)


def first_showing(user: str) -> pl.Expr:
    """Which impressions make rows: a request shows an item once, and so does a user's moment without a request."""
    alone = pl.col("request").is_null()
    first = pl.struct("request", user, "item", pl.when(alone).then("sent")).is_first_distinct()
    return first | (alone & (pl.col(user).is_null() | pl.col("sent").is_null()))


def attribute(events: pl.DataFrame, rows: pl.DataFrame, window: int) -> pl.DataFrame:
    """The events with `row`, the place of their impression among the rows, and their `outcome`.

    An event labels its item's impression in its request, or else its person's last impression of the item. Either
    must be at most `window` before it, by the senders' times.
    """
    rows = rows.with_columns(match=pl.int_range(pl.len(), dtype=pl.UInt32))

    def wait(found: pl.Series) -> pl.Series:
        return events["sent"] - rows["sent"].gather(found)

    def timely(found: pl.Series) -> pl.Series:
        return found.set((wait(found) > window).fill_null(False), None)

    named = nearest(events, rows, "sent", ["request", "item", "person"], "nearest")
    if named.has_nulls():
        named = named.fill_null(nearest(events, rows, "sent", ["request", "item"], "nearest"))
    row = timely(named)
    if row.has_nulls():
        last, following = (nearest(events, rows, "sent", ["person", "item"], way) for way in ("backward", "forward"))
        plausible = timely(last).is_null()
        if "ranked" in rows:  # the next impression is the event's own only if its list had been ranked by then
            plausible = (rows["ranked"].gather(following) <= events["at"]).fill_null(plausible)
        overtook = plausible & (wait(following) >= -OVERTAKING)
        row = pl.select(pl.coalesce(row, pl.when(overtook).then(following), timely(last), named, last)).to_series()
    waited, outcome = pl.lit(wait(row)), pl.lit("joined")
    for name, case in {"early": waited < 0, "late": waited > window, "unmatched": waited.is_null()}.items():
        outcome = pl.when(case).then(pl.lit(name)).otherwise(outcome)
    return events.with_columns(row=row, outcome=outcome)


def labels_of(attributed: pl.DataFrame, rows: int, time: str) -> pl.DataFrame:
    """For each row, the `amount` of the events that label it, and the `first` of their times; or nulls."""
    found = attributed.filter(LABELS_ITS_ROW).group_by("row").agg(amount=AMOUNT.sum(), first=pl.min(time))
    return pl.select(row=pl.int_range(rows, dtype=pl.UInt32)).join(found, "row", "left", maintain_order="left")


def nearest(
    left: pl.DataFrame, right: pl.DataFrame, on: str, by: list[str], way: Literal["backward", "forward", "nearest"]
) -> pl.Series:
    """For each left row, the `match` of the right row with the same keys that is nearest in that direction."""
    probes = left.select(on, *by).with_row_index("place").sort(on, maintain_order=True)
    known = right.select(on, *by, "match").join(probes, by, "semi", maintain_order="left").sort(on, maintain_order=True)
    return probes.join_asof(known, on=on, by=by, strategy=way, check_sortedness=False).sort("place")["match"]
