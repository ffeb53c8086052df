"""A column's feature type, from its values and its name."""

import re
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rankd.errors import RankdError
from rankd.features.schema import Field
from rankd_training.init.headers import share
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text
from rankd_training.io.leaks import words
from rankd_training.io.log_shapes import entries

_NUMBER = r"^[-+]?(\d{1,3}(\s\d{3})+([.,]\d+)?|[\d.,]*\d)([eE][-+]?\d+)?$"
DATE = r"^\d{4}[-/.]\d\d?[-/.]\d\d?|^\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}|^[A-Za-z]{3,9} \d\d?,? \d{4}"
_CODE = re.compile(
    r"(^|_)(id|code|zip|zipcode|postcode|postal|type|kind|city|region|country|category|occupation|device)(_|$)"
)
_AMOUNT = re.compile(r"(^|_)(age|price|cost|count|num|n|length|size|score|amount|year|days|total|duration)(_|$)")
_MOMENT = re.compile(r"(^|_)(time|at|date|ts|timestamp|published|created)(_|$)")


class TypeGuess(NamedTuple):
    spec: dict[str, Any] | None  # None to leave it out
    why: str = ""


def guess_type(table: Table, name: str, *, timed: bool) -> TypeGuess:
    """Whatever it proposes can read every value of the column."""
    if (guess := _by_values(table, name)).spec is None:
        return guess
    if guess.spec["type"] == "time" and not timed:
        return TypeGuess(None, "it is a time, and the events have none to measure its age from")
    try:
        columns.feature(table, Field(name=name, side="item", **guess.spec))
    except RankdError as error:
        if guess.spec["type"] != "number":
            return TypeGuess(None, str(error).rstrip("."))
        values = columns.trimmed(table.frame[name])
        strays = (values.is_not_null() & ~values.str.contains(_NUMBER) & values.is_first_distinct()).arg_true()[:3]
        found = " ".join(str(table.error(row, name, "not a number")) for row in strays) or str(error)
        return TypeGuess({"type": "category"}, f'{found} Once that is mended, it can be a "number".')
    return guess


def is_time(column: pl.Series) -> bool:
    return share(column, DATE) > 0.9 or bool(share(column, r"^\d{9,13}$") == 1 and _MOMENT.search(words(column.name)))


def _by_values(table: Table, name: str) -> TypeGuess:
    column, named = table.frame[name], words(name)
    if column.dtype == pl.Duration:
        return TypeGuess(None, "it is a duration; give it as a number")
    if column.dtype == pl.Struct or (column.dtype.is_nested() and column.explode().dtype.is_nested()):
        return TypeGuess(None, "it is nested")
    if column.dtype.is_nested():
        return TypeGuess({"type": "vector" if column.explode().dtype.is_float() else "tags"})
    values = columns.trimmed(column).drop_nulls()
    if (distinct := values.n_unique()) + (len(values) < len(column)) < 2:
        return TypeGuess(None, "it is the same in every row")
    if is_time(values):
        return TypeGuess({"type": "time"}, "used as its age")
    if share(values, _NUMBER) > 0.9:
        return TypeGuess({"type": "number" if _is_amount(values, named) else "category"})
    if share(values, r"^\[?\s*(-?\d*\.\d+(e-?\d+)?[\s,;]*){3,}\]?$") > 0.9:
        return TypeGuess({"type": "vector"})
    if share(values, r"^\[.*\]$") > 0.9 and entries(values[:200]).list.len().max() != 1:
        return TypeGuess({"type": "tags"})
    for separator in "|;,":
        parts = values[:5000].str.split(separator).explode().str.strip_chars()
        if share(values, re.escape(separator)) > 0.1 and parts.n_unique() < 0.6 * values[:5000].n_unique() + 20:
            return TypeGuess({"type": "tags", "separator": separator})
    wordy = share(values, r"\w\W*\s\W*\w|\p{Han}{4}") > 0.4 and distinct > min(200, len(values) / 2)
    if wordy or named in ("title", "query", "headline", "description"):
        return TypeGuess({"type": "text"})
    if distinct > 0.95 * len(values) > 20:
        return TypeGuess(None, "nearly every row has a value of its own")
    return TypeGuess({"type": "category"})


def _is_amount(values: pl.Series, name: str) -> bool:
    """Whole numbers are amounts if neighbouring values are about as frequent; codes' frequencies jump about."""
    if _CODE.search(name) or share(values, r"^0\d|^\d{16}") > 0:
        return False
    if share(values, r"[.,]\d*[1-9]") > 0 or _AMOUNT.search(name):
        return True
    counts = as_text(values).cast(pl.Float64, strict=False).drop_nulls().alias("value").value_counts().sort("value")
    sizes = np.log(counts["count"].to_numpy().astype(float))
    return len(sizes) > 5 and bool(len(sizes) > len(values) / 3 or np.diff(sizes).var() < sizes.var())
