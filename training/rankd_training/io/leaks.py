"""Columns that may hold what was known only after the click."""

import re

import numpy as np
import polars as pl

from rankd_training.io.files import as_text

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
_FEWEST, _NEARLY_ALL, _STRAYS = 20, 0.995, 0.08


def words(name: str) -> str:
    """`userId` and `User ID` as `user_id`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def leak(column: pl.Series, labels: pl.Series | None, *, by_name: bool = True) -> str | None:
    """Why a column of the event rows is suspect: by what it tells of the labels, or else by its name."""
    if labels is not None and 0 < labels.sum() < len(labels):
        rows = pl.DataFrame({"value": as_text(column), "label": labels})
        usual = rows.filter(label=0)["value"].mode().sort()[:1]
        others = rows.filter(~pl.col("value").eq_missing(pl.lit(usual).first()))
        clicks, theirs = float(labels.sum()), float(others["label"].sum())
        if len(others) >= max(_FEWEST, clicks / 50) and 1 - theirs / len(others) < _STRAYS * (1 - clicks / len(labels)):
            if theirs < clicks * _NEARLY_ALL:
                return "it has a value of its own almost only on clicked rows, so it is known only after the click"
            return "it gives the label away"
        if _tells_all(rows, column):
            return "it gives the label away"
    name = words(column.name)
    if by_name and _AFTERWARDS.search(name) and not _BEFOREHAND.search(name):
        return "by its name, it is known only after the item was shown"
    return None


def total_of_outcomes(name: str) -> str | None:
    """Why a column of a users' or an items' file without versions is suspect."""
    return (
        "by its name it sums up the whole log, and so holds each row's own outcome"
        if _TOTALS.search(words(name))
        else None
    )


def _tells_all(rows: pl.DataFrame, column: pl.Series) -> bool:
    """Whether its order sorts the labels, or its values in half of the rows foretell the other half's."""
    numbers = rows["value"].cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count() and numbers.n_unique() > 100:
        ranks, clicked = numbers.fill_null(-np.inf).rank().to_numpy(), rows["label"].to_numpy() == 1
        return bool(
            abs(ranks[clicked].mean() - ranks[~clicked].mean()) / len(rows) > _NEARLY_ALL - 0.5
        )  # AUC less a half
    half = np.random.default_rng(0).random(len(rows)) < 0.5
    guesses = rows.filter(half).group_by("value").agg(guess=pl.col("label").mean() > 0.5)
    tried = rows.filter(~half).join(guesses, "value", "left", nulls_equal=True)
    right = tried.group_by("label").agg(right=pl.col("guess").eq_missing(pl.col("label") == 1).mean(), rows=pl.len())
    return len(right) == 2 and bool((right["right"] > 0.97).all()) and bool((right["rows"] >= _FEWEST / 2).all())
