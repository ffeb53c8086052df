"""Label leakage: finding columns that may hold what was known only after the click."""

import re

import numpy as np
import polars as pl

from rankd_training.io.files import as_text
from rankd_training.io.names import snake_case

_AFTERWARDS = re.compile(
    r"(^|_)(rating|stars|read|dwell|watch(ed)?|watchtime|scroll|next|purchased?|bought|conversion|converted|revenue"
    r"|click(ed)?|liked?|carted|completed?|label|target|spent|time_on)(_|$)"
)
_BEFOREHAND = re.compile(
    r"(^|_)(avg|average|mean|past|prev(ious)?|last|prior|hist(ory)?|count|rate|ctr|user|item|\d+[dh])(_|$)"
)
_TOTALS = re.compile(
    r"(^|_)(clicks|ctr|click_(count|rate)|views|purchases|sales|likes|(avg|average|mean|num)_ratings?)(_|$)"
)
_MIN_ROWS = 20  # fewer rows are no evidence
_NEARLY_ALL = 0.995
_MAX_NEGATIVE_RATIO = 0.08  # the share of negatives among the rows with a leaking value, over their share in all rows


def leak_reason(column: pl.Series, labels: pl.Series | None, *, by_name: bool = True) -> str | None:
    """Say why a column of the events may leak the label, or return None.

    Its values are compared with the labels first. If that finds nothing and `by_name` is set, its name is judged.
    """
    if labels is not None and 0 < labels.sum() < len(labels) and (reason := _reason_from_values(column, labels)):
        return reason
    name = snake_case(column.name)
    if by_name and _AFTERWARDS.search(name) and not _BEFOREHAND.search(name):
        return "by its name, it is known only after the item was shown"
    return None


def aggregate_leak_reason(name: str) -> str | None:
    """Say why a column such as `clicks`, in a users' or an items' file without versions, may leak; or return None."""
    if _TOTALS.search(snake_case(name)):
        return "by its name it sums up the whole log, and so holds each row's own outcome"
    return None


def _reason_from_values(column: pl.Series, labels: pl.Series) -> str | None:
    """Look for a column such as dwell time, which has one default value on nearly all rows without a click."""
    rows = pl.DataFrame({"value": as_text(column), "label": labels})
    default = rows.filter(label=0)["value"].mode().sort()[:1]
    others = rows.filter(~pl.col("value").eq_missing(pl.lit(default).first()))
    clicks = float(labels.sum())
    clicks_of_others = float(others["label"].sum())
    if len(others) >= max(_MIN_ROWS, clicks / 50):
        negative_share = 1 - clicks_of_others / len(others)
        if negative_share < _MAX_NEGATIVE_RATIO * (1 - clicks / len(labels)):
            if clicks_of_others < clicks * _NEARLY_ALL:
                return "it has a value of its own almost only on clicked rows, so it is known only after the click"
            return "it gives the label away"
    return "it gives the label away" if _predicts_label(rows, column) else None


def _predicts_label(rows: pl.DataFrame, column: pl.Series) -> bool:
    """Tell whether the column alone predicts the label almost perfectly.

    A number is judged by its AUC. A category is learned on one half of the rows and tested on the other half.
    """
    numbers = rows["value"].cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count() and numbers.n_unique() > 100:
        ranks = numbers.fill_null(-np.inf).rank().to_numpy()
        clicked = rows["label"].to_numpy() == 1
        auc_from_half = abs(ranks[clicked].mean() - ranks[~clicked].mean()) / len(rows)
        return bool(auc_from_half > _NEARLY_ALL - 0.5)
    half = np.random.default_rng(0).random(len(rows)) < 0.5
    guesses = rows.filter(half).group_by("value").agg(guess=pl.col("label").mean() > 0.5)
    tried = rows.filter(~half).join(guesses, "value", "left", nulls_equal=True)
    right = tried.group_by("label").agg(right=pl.col("guess").eq_missing(pl.col("label") == 1).mean(), rows=pl.len())
    return len(right) == 2 and bool((right["right"] > 0.97).all()) and bool((right["rows"] >= _MIN_ROWS / 2).all())
