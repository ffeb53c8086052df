"""Guessing a column's feature type from its values and its name."""

import re
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.errors import RankdError
from rankd.features.schema import Field
from rankd_training.init.patterns import DATE, match_rate
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text
from rankd_training.io.log_shapes import parse_lists
from rankd_training.io.names import snake_case

_NUMBER = r"^[-+]?(\d{1,3}(\s\d{3})+([.,]\d+)?|[\d.,]*\d)([eE][-+]?\d+)?$"
_CODE = re.compile(
    r"(^|_)(id|code|zip|zipcode|postcode|postal|type|kind|city|region|country|category|occupation|device)(_|$)"
)
_AMOUNT = re.compile(r"(^|_)(age|price|cost|count|num|n|length|size|score|amount|year|days|total|duration)(_|$)")
_MOMENT = re.compile(r"(^|_)(time|at|date|ts|timestamp|published|created)(_|$)")


class TypeGuess(NamedTuple):
    """What `rankd init` proposes for one column."""

    spec: dict[str, Any] | None  # the feature's settings, or None to leave the column out
    why: str = ""  # a remark for the user


def guess_type(table: Table, name: str, *, timed: bool) -> TypeGuess:
    """Guess a column's type, and check that every value of the column can be read as that type.

    `timed` says that the events have times. A column of numbers with a few other values becomes a category.
    """
    guess = _by_values(table, name)
    if guess.spec is None:
        return guess
    if guess.spec["type"] == "time" and not timed:
        return TypeGuess(None, "it is a time, and the events have none to measure its age from")
    try:
        columns.parse_feature(table, Field(name=name, side="item", **guess.spec))
    except RankdError as error:
        if guess.spec["type"] != "number":
            return TypeGuess(None, str(error).rstrip("."))
        values = columns.trimmed(table.frame[name])
        strays = (values.is_not_null() & ~values.str.contains(_NUMBER) & values.is_first_distinct()).arg_true()[:3]
        found = " ".join(str(table.error(row, name, "not a number")) for row in strays) or str(error)
        return TypeGuess({"type": "category"}, f'{found} Once that is mended, it can be a "number".')
    return guess


def is_time(column: pl.Series) -> bool:
    """Tell whether a column holds dates, or holds epoch numbers under a name that suggests a time."""
    if match_rate(column, DATE) > 0.9:
        return True
    return match_rate(column, r"^\d{9,13}$") == 1 and bool(_MOMENT.search(snake_case(column.name)))


def _by_values(table: Table, name: str) -> TypeGuess:
    """Guess a type from a sample of the values. The first rule that fits decides."""
    column = table.frame[name]
    plain_name = snake_case(name)
    if column.dtype == pl.Duration:
        return TypeGuess(None, "it is a duration; give it as a number")
    if column.dtype == pl.Struct or (column.dtype.is_nested() and column.explode().dtype.is_nested()):
        return TypeGuess(None, "it is nested")
    if column.dtype.is_nested():
        return TypeGuess({"type": "vector" if column.explode().dtype.is_float() else "tags"})
    values = columns.trimmed(column).drop_nulls()
    distinct = values.n_unique()
    has_blanks = len(values) < len(column)
    if distinct + has_blanks < 2:
        return TypeGuess(None, "it is the same in every row")
    if is_time(values):
        return TypeGuess({"type": "time"}, "used as its age")
    if match_rate(values, _NUMBER) > 0.9:
        return TypeGuess({"type": "number" if _is_amount(values, plain_name) else "category"})
    if match_rate(values, r"^\[?\s*(-?\d*\.\d+(e-?\d+)?[\s,;]*){3,}\]?$") > 0.9:
        return TypeGuess({"type": "vector"})
    if match_rate(values, r"^\[.*\]$") > 0.9 and parse_lists(values[:200]).list.len().max() != 1:
        return TypeGuess({"type": "tags"})
    for separator in "|;,":
        parts = values[:5000].str.split(separator).explode().str.strip_chars()
        parts_repeat = parts.n_unique() < 0.6 * values[:5000].n_unique() + 20
        if parts_repeat and match_rate(values, re.escape(separator)) > 0.1:
            return TypeGuess({"type": "tags", "separator": separator})
    wordy = match_rate(values, r"\w\W*\s\W*\w|\p{Han}{4}") > 0.4 and distinct > min(200, len(values) / 2)
    if wordy or plain_name in ("title", "query", "headline", "description"):
        return TypeGuess({"type": "text"})
    if distinct > 0.95 * len(values) > 20:
        return TypeGuess(None, "nearly every row has a value of its own")
    return TypeGuess({"type": "category"})


def _is_amount(values: pl.Series, name: str) -> bool:
    """Tell whether a column of numbers holds amounts, and not codes such as ids.

    Where the name and the spelling do not decide, the frequencies do: neighbouring amounts are about equally frequent,
    while the frequencies of codes jump about.
    """
    if _CODE.search(name) or match_rate(values, r"^0\d|^\d{16}") > 0:
        return False
    if match_rate(values, r"[.,]\d*[1-9]") > 0 or _AMOUNT.search(name):
        return True
    counts = as_text(values).cast(pl.Float64, strict=False).drop_nulls().alias("value").value_counts().sort("value")
    log_counts: NDArray[np.float64] = np.log(counts["count"].to_numpy().astype(float))
    if len(counts) <= 5:
        return False
    return len(counts) > len(values) / 3 or bool(np.diff(log_counts).var() < log_counts.var())
