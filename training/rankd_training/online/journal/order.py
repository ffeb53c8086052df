"""Keeping the writes to a record in their order, although the service's clock was ahead for some."""

import polars as pl

from rankd.clock import HOUR
from rankd.store.records import KINDS


def in_order(frame: pl.DataFrame, now: int) -> pl.DataFrame:
    """For entries in the order of their streams. A write is dated before the next one to its record.

    One from the future is also dated before now, and before its user's next event.
    """
    at, is_record = pl.col("at"), pl.col("kind").is_in(KINDS)
    owner = pl.col("user"), pl.when(kind="item").then(pl.col("items").list.first())
    if frame.select((is_record & (at > now + HOUR)).any()).item():
        following = pl.when(pl.col("kind") != "ranking").then(at).fill_null(now).cum_min(reverse=True).over(owner)
        frame = frame.with_columns(
            at=pl.when(is_record & (at > now + HOUR)).then(following.clip(upper_bound=now) - 1).otherwise(at)
        )
    records = frame.select("at", "kind", "user", "items").with_row_index().filter(is_record)
    ordered = records.select(at.cum_min(reverse=True).over(owner)).to_series()
    return frame.with_columns(frame["at"].clone().scatter(records["index"], ordered))
