"""Backends that report clicks and no impressions. Their clicks become the rows, and negatives are drawn for them."""

from typing import Literal

import polars as pl

from rankd.clock import HOUR
from rankd.ingest.frequency_cap import FREQUENCY_CAP
from rankd_training.config import Config

_MIN_EVENTS = 20  # fewer events than this may be strays, and say nothing about what a backend reports
_MAX_ROWS_AN_HOUR = 100  # for one user

# What the backend is known to report. With "clicks so far", the model moves on to impressions once they come.
type Feedback = Literal["impressions", "clicks", "clicks so far", "unknown"]


def feedback_of(config: Config | None, drew_negatives: bool | None) -> Feedback:
    """Tell what the backend reports: from the config if it says, and else from what the model has learned so far."""
    if config and config.data.clicks_only:
        return "clicks"
    if config and config.data.label:
        return "impressions"
    if drew_negatives is None:
        return "unknown"
    return "clicks so far" if drew_negatives else "impressions"


def clicks_are_rows(feedback: Feedback, impressions: pl.DataFrame, clicks: pl.DataFrame) -> bool:
    """Decide whether a period's rows are its clicks, and not its impressions.

    Where `feedback` leaves that open, users are counted and not events, so that no single user decides it.
    """
    if feedback in ("impressions", "clicks"):
        return feedback == "clicks"
    if feedback == "unknown" and len(clicks) < max(_MIN_EVENTS, 2 * len(impressions)):
        return False
    return len(impressions) < _MIN_EVENTS or clicks["person"].n_unique() >= 2 * impressions["person"].n_unique()


def cap_floods(clicks: pl.DataFrame) -> pl.DataFrame:
    """Set the outcome `capped` on the surplus clicks of a user who has very many in an hour.

    That user keeps the first ones, and only a few for each item. Clicks without a user count as one user's if they
    have the same time.
    """
    anonymous_moment = pl.when(pl.col("user").is_null()).then(pl.coalesce("timestamp", "at")).alias("moment")
    user_hour = [pl.col("user"), anonymous_moment, pl.col("at") // HOUR]
    is_new = pl.col("outcome") != "repeated"
    clicks = clicks.with_columns(
        in_flood=is_new.sum().over(user_hour) > _MAX_ROWS_AN_HOUR,
        under_item_cap=is_new & (is_new.cum_sum().over(*user_hour, "item") <= FREQUENCY_CAP),
    )
    kept = pl.col("under_item_cap") & (pl.col("under_item_cap").cum_sum().over(user_hour) <= _MAX_ROWS_AN_HOUR)
    outcome = pl.when(pl.col("in_flood"), is_new, ~kept).then(pl.lit("capped")).otherwise("outcome")
    return clicks.with_columns(outcome=outcome).drop("in_flood", "under_item_cap")
