"""Attribution: deciding which impression a click labels, and whether the click came too late to label it.

This is rankd's only attribution rule, so one log gives one set of labels however it arrives. `samples.typed_events`
applies it to files, and `online.journal.join` applies it to the journal. Purchases and other auxiliary labels are
attributed as clicks are, each with its own attribution window.

A late click is attributed in `attribute`, by the time that its sender gave it and not by when it arrived:

- A click that arrives late, but is dated inside the window, labels its impression like any other.
- A click that is dated after the window gets the outcome `late`, and its impression stays a negative. The click still
  enters its user's history and its item's counters.

Every frame here has one row for each item of an event, with the columns `request`, `person` (the user), `item` and
`sent` (the sender's time). Events also have a `value`. In the journal, events have `at`, the time of their arrival, and
impressions have `ranked`, the time when their list was ranked.
"""

from typing import Literal

import polars as pl

from rankd.clock import MINUTE
from rankd.features.schema import CLICK
from rankd.store.event_types import BELOW_THRESHOLD, EventTypes

MAX_EARLY = MINUTE  # an event may be dated this long before its impression, where no request id joins the two
IS_ATTRIBUTED = pl.col("outcome").is_in(["joined", "early"])  # these are the outcomes that label an impression
AMOUNT = pl.col("value").fill_null(1).clip(-1e15, 1e15)  # what an event adds to a regression; its square fits a float32


def attribute(events: pl.DataFrame, rows: pl.DataFrame, window: int) -> pl.DataFrame:
    """Match each event, such as a click, to one of the impressions in `rows`.

    An event belongs to its item's impression in its own request, or else to its user's last impression of the item.
    That impression must be at most `window` milliseconds before the event, by the senders' times.

    The events are returned with `row`, the position of their impression in `rows`, and with one of these as `outcome`:

    - `joined`: the event is inside the window, and labels the impression.
    - `early`: the event is dated before its impression, and still labels it.
    - `late`: the event is dated after the window closed, and labels nothing.
    - `unmatched`: the event has no impression, and `row` is null.
    """
    rows = rows.with_columns(match=pl.int_range(pl.len(), dtype=pl.UInt32))

    def delay_after(impression: pl.Series) -> pl.Series:
        return events["sent"] - rows["sent"].gather(impression)

    def unless_late(impression: pl.Series) -> pl.Series:
        return impression.set((delay_after(impression) > window).fill_null(False), None)

    in_request = asof_match(events, rows, "sent", ["request", "item", "person"], "nearest")
    if in_request.has_nulls():
        in_request = in_request.fill_null(asof_match(events, rows, "sent", ["request", "item"], "nearest"))
    row = unless_late(in_request)
    if row.has_nulls():
        previous = asof_match(events, rows, "sent", ["person", "item"], "backward")
        following = asof_match(events, rows, "sent", ["person", "item"], "forward")
        may_be_early = unless_late(previous).is_null()
        if "ranked" in rows:  # the next impression can be the event's own only if its list had been ranked by then
            may_be_early = (rows["ranked"].gather(following) <= events["at"]).fill_null(may_be_early)
        is_early = may_be_early & (delay_after(following) >= -MAX_EARLY)
        # The last two choices lie outside the window. They only tell a late event from an unmatched one.
        choices = row, pl.when(is_early).then(following), unless_late(previous), in_request, previous
        row = pl.select(pl.coalesce(*choices)).to_series()
    delay = pl.lit(delay_after(row))
    outcome = (
        pl.when(delay.is_null())
        .then(pl.lit("unmatched"))
        .when(delay > window)
        .then(pl.lit("late"))
        .when(delay < 0)
        .then(pl.lit("early"))
        .otherwise(pl.lit("joined"))
    )
    return events.with_columns(row=row, outcome=outcome)


def labels_by_row(attributed: pl.DataFrame, rows: int, time: str) -> pl.DataFrame:
    """Sum up the result of `attribute` for each of the `rows` impressions.

    `amount` is the total value of the events that label the impression, and `first` is the earliest of their times in
    the column `time`. Both are null for an impression that no event labels.
    """
    found = attributed.filter(IS_ATTRIBUTED).group_by("row").agg(amount=AMOUNT.sum(), first=pl.min(time))
    return pl.select(row=pl.int_range(rows, dtype=pl.UInt32)).join(found, "row", "left", maintain_order="left")


def is_first_impression(user: str) -> pl.Expr:
    """Deduplicate impressions: the expression is true for those that become training rows.

    A request shows an item once. Without a request id, a user sees an item once in each moment. An impression that has
    no request id, and lacks its user or its time too, is never taken for a duplicate.
    """
    no_request = pl.col("request").is_null()
    first = pl.struct("request", user, "item", pl.when(no_request).then("sent")).is_first_distinct()
    return first | (no_request & (pl.col(user).is_null() | pl.col("sent").is_null()))


def event_role(types: EventTypes) -> pl.Expr:
    """Map the columns `type` and `value` to what each event means, as `EventTypes.role` does for a single event."""
    found = pl.col("type").replace(types.roles) if types.roles else pl.col("type")
    if types.threshold is None:
        return found
    return pl.when(found == CLICK, pl.col("value") < types.threshold).then(pl.lit(BELOW_THRESHOLD)).otherwise(found)


def asof_match(
    left: pl.DataFrame, right: pl.DataFrame, on: str, by: list[str], way: Literal["backward", "forward", "nearest"]
) -> pl.Series:
    """Do an as-of join, and return the column `match` of the right row that each left row finds, or null.

    A left row finds the right row that has the same keys `by` and is closest to it in `on`, in the direction `way`.
    """
    probes = left.select(on, *by).with_row_index("place").sort(on, maintain_order=True)
    known = right.select(on, *by, "match").join(probes, by, "semi", maintain_order="left").sort(on, maintain_order=True)
    return probes.join_asof(known, on=on, by=by, strategy=way, check_sortedness=False).sort("place")["match"]
