"""Parsing a table's columns as ids, labels, numbers, times and feature values.

A cell that cannot be read raises an error that names its file and line.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.ids import MISSING_ID, record_key
from rankd.features.parsing import UnreadableValue, parse
from rankd.features.schema import Field
from rankd.features.times import EARLIEST, EXPECTED_TIME, LATEST, epoch_millis, format_time
from rankd_training.io import files
from rankd_training.io.dates import AmbiguousDate, parse_dates
from rankd_training.io.files import Table, as_text

Index = NDArray[np.signedinteger[Any]]  # positions in another array

_CHUNK_ROWS = 2_000_000  # working on a chunk at a time keeps the peak of memory low
_BLANKS = ["", "nan", "null", "none", "na", "n/a", "#n/a", "nat", "\\n"]
_LABELS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "t": 1, "y": 1, "0": 0, "0.0": 0, "false": 0, "no": 0, "f": 0, "n": 0}
_POINT = r"(?-u)^[+-]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?$"  # 1,234.5
_COMMA = r"^[+-]?([0-9]{1,3}([. \u00a0\u202f][0-9]{3})+|[0-9]+)(,[0-9]+)?([eE][+-]?[0-9]+)?$"  # 1.234,5
_SPREADSHEET_DAYS = 25_569, 73_050  # 1970 to 2100
_YEARS = 1800, 2100
_EPOCHS = 1e8, 9e12  # whole numbers of this size can only be seconds or milliseconds


class ParsedColumn(NamedTuple):
    """A dictionary-encoded field: its distinct values, parsed, and each row's code among them. Code 0 is missing."""

    values: NDArray[Any]
    codes: Index

    @property
    def present(self) -> NDArray[np.bool_]:
        """Tell for each row whether it has a value."""
        present: NDArray[np.bool_] = self.is_value[self.codes]
        return present

    @property
    def is_value(self) -> NDArray[np.bool_]:
        """Tell for each distinct value whether it is a real one, and not missing."""
        first = self.values[:, 0]
        return np.asarray(first != MISSING_ID if first.dtype == np.uint64 else ~np.isnan(first))


def distinct(column: pl.Series) -> tuple[list[Any], Index]:
    """Dictionary-encode a column: return its distinct values and each row's index among them.

    The values start with None, and the others follow in the order in which they first appear.
    """
    if column.dtype.is_nested() or column.dtype == pl.Null:
        rows = column.to_frame("value").with_row_index("row")
        first_with_value = rows.select(pl.col("row").min().over("value")).to_series()
        first, index = np.unique(first_with_value, return_inverse=True)
        return [None, *column.gather(first).to_list()], np.where(column.is_null(), 0, index + 1)
    column = json_values(column)
    values = pl.concat([column.clear(1), uniques(column).drop_nulls()])
    return values.to_list(), codes(column, values)


def uniques(column: pl.Series) -> pl.Series:
    """Return a column's distinct values in the order in which they first appear."""
    starts = range(0, len(column), _CHUNK_ROWS)
    parts = [column.slice(start, _CHUNK_ROWS).unique(maintain_order=True) for start in starts]
    return parts[0] if len(parts) == 1 else pl.concat([column.clear(), *parts]).unique(maintain_order=True)


def codes(keys: pl.Series, values: pl.Series) -> Index:
    """Return the position of each key among the distinct `values`, or 0 for a key that is not among them."""
    found = np.empty(len(keys), np.int32)
    if keys.dtype == pl.Categorical:
        # Categories are numbers already, so a lookup table replaces the join. Its last entry stands for null.
        key_numbers = keys.to_physical()
        value_numbers = values.cast(pl.Categorical).to_physical()
        highest = max(cast(int, part.max() or 0) for part in (key_numbers, value_numbers))
        places = np.zeros(highest + 2, np.int32)
        places[value_numbers.drop_nulls()] = value_numbers.is_not_null().arg_true()
        for start in range(0, len(keys), _CHUNK_ROWS):
            part = key_numbers.slice(start, _CHUNK_ROWS).fill_null(len(places) - 1).to_numpy()
            found[start : start + _CHUNK_ROWS] = places.take(part)
        return found
    numbered = values.to_frame("id").with_row_index("code")
    step = max(_CHUNK_ROWS, len(values))
    for start in range(0, len(keys), step):
        joined = keys.slice(start, step).to_frame("id").join(numbered, "id", "left", maintain_order="left")
        found[start : start + step] = joined["code"].fill_null(0)
    return found


def _once_per_value[**P](
    read: Callable[Concatenate[Table, str, P], pl.Series],
) -> Callable[Concatenate[Table, str, P], pl.Series]:
    """Speed up a column's parser: on a long column that repeats its values, it parses each distinct value once.

    The parser is given the first row of each value, so an error still names the first bad line.
    """

    @wraps(read)
    def read_distinct(table: Table, name: str, /, *arguments: P.args, **options: P.kwargs) -> pl.Series:
        column = table.frame[name]
        if len(column) < files.LARGE_ROWS or column.dtype.is_nested() or column.dtype.is_float():
            return read(table, name, *arguments, **options)
        if uniques(column.head(_CHUNK_ROWS)).len() * 2 > min(len(column), _CHUNK_ROWS):
            return read(table, name, *arguments, **options)
        values = uniques(column)
        index = codes(column, values)
        index[column.is_null()] = values.is_null().arg_max() or 0
        # Values are numbered as they first appear, so the running maximum steps up at each value's first row.
        every_code = np.arange(len(values), dtype=np.int32)
        first_rows: NDArray[np.intp] = np.maximum.accumulate(index).searchsorted(every_code)
        distinct_rows = Table(column.to_frame(), table.sources).take(first_rows)
        return read(distinct_rows, name, *arguments, **options).gather(index)

    return read_distinct


def refuse(table: Table, name: str, bad: pl.Series | NDArray[np.bool_], expected: str) -> None:
    """Raise an error for the first `bad` row of a column, if there is one."""
    if bad.any():
        raise table.error(pl.Series(bad).arg_true()[0], name, expected)


def keys(table: Table, name: str, dtype: type[pl.DataType] = pl.String) -> pl.Series:
    """Read a column of ids, and spell each as the feature store does."""
    values, index = distinct(table.frame[name])
    spelled: list[str | None] = []
    try:
        for value in values:
            spelled.append(record_key(value))
    except ValueError as error:
        refuse(table, name, index == len(spelled), str(error))
    return pl.Series(name, spelled, dtype).gather(index)


@_once_per_value
def labels(table: Table, name: str, blank: int | None = None) -> pl.Series:
    """Read a column of binary labels as 0 and 1. An empty cell becomes `blank`, or is an error if that is None."""
    text = as_text(table.frame[name]).str.strip_chars().str.to_lowercase().str.replace(r"^([01])[.,]0+$", "$1")
    result = text.replace_strict(_LABELS, default=None, return_dtype=pl.Int8)
    if blank is not None:
        result = result.set(trimmed(text).is_null(), blank)
    refuse(table, name, result.is_null(), "a label must be 0/1, true/false or yes/no")
    return result


def trimmed(column: pl.Series) -> pl.Series:
    """Return a column as text without surrounding spaces. Blanks such as `NaN` and `N/A` become null."""
    text = as_text(column).str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(_BLANKS).fill_null(False), None)


@_once_per_value
def numbers(table: Table, name: str) -> pl.Series:
    """Read a column of finite numbers as float64. An empty cell becomes null."""
    column = table.frame[name]
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        # A float32 goes by way of text, so that its 0.1 equals the 0.1 that a request will send.
        result = (column.cast(pl.String) if column.dtype == pl.Float32 else column).cast(pl.Float64).fill_nan(None)
    else:
        text = trimmed(column).str.replace("(?i)^true$", "1").str.replace("(?i)^false$", "0")
        result = text.cast(pl.Float64, strict=False)
        if (unread := result.is_null() & text.is_not_null()).any():
            result = _without_separators(table, name, text, unread).cast(pl.Float64)
    refuse(table, name, result.is_infinite(), "expected a finite number")
    return result


def _without_separators(table: Table, name: str, text: pl.Series, unread: pl.Series) -> pl.Series:
    """Rewrite `1,234.5` or `1.234,5` as `1234.5`. Exactly one of the two styles must fit the whole column.

    `unread` marks the cells that are not plain numbers.
    """
    decimal_point = bool((text.str.contains(_POINT) | ~unread).all())
    decimal_comma = bool(text.str.contains(_COMMA).all())
    if decimal_point == decimal_comma:
        readable = text.str.contains(_POINT) | text.str.contains(_COMMA)
        refuse(table, name, unread & ~readable, "expected a number")
        refuse(table, name, unread, "its comma may mark decimals or thousands; write numbers as 1234.5")
    if decimal_point:
        return text.str.replace_all(",", "")
    return text.str.replace_all(r"[.\s]", "").str.replace(",", ".")


@_once_per_value
def times(table: Table, name: str, *, hours: bool = False) -> pl.Series:
    """Read a column of times as UTC milliseconds. An empty cell becomes null, and an ambiguous column is an error.

    With `hours`, the form YYMMDDHH is read too. That is not for features, since a request could not send it.
    """
    column = table.frame[name]
    if column.dtype in (pl.Datetime, pl.Date):
        result = column.dt.epoch("ms")
        shown = Table(result.to_frame(), table.sources)  # Python cannot show a date that is out of its range
        refuse(shown, name, ~result.is_between(EARLIEST, LATEST).fill_null(True), "expected a year from 1 to 9999")
        return result
    if column.dtype.is_integer() and not column.has_nulls() and column.cast(pl.Float64).is_between(*_EPOCHS).all():
        return pl.Series(name, epoch_millis(column.to_numpy()).astype(np.int64))
    text = trimmed(column).str.replace(r"^(\d+)\.0$", "$1")
    if hours and text.str.contains(r"^\d{8}$").all():
        by_hour = (text + "00").str.to_datetime("%y%m%d%H%M", time_unit="ms", strict=False)
        if by_hour.null_count() == text.null_count():
            by_day = text.str.contains("^(19|20)") & text.str.to_date("%Y%m%d", strict=False).is_not_null()
            if by_day.all():
                refuse(table, name, by_day, "it may be YYYYMMDD or YYMMDDHH; write dates as 2024-05-18")
            return by_hour.dt.epoch("ms")
    for digits, layout in ((8, "%Y%m%d"), (14, "%Y%m%d%H%M%S")):
        if text.str.contains(rf"^(19|20)\d{{{digits - 2}}}$").all():
            dates = text.str.to_datetime(layout, time_unit="ms", strict=False)
            if dates.null_count() == text.null_count():
                return dates.dt.epoch("ms")
    numeric = text.cast(pl.Float64, strict=False)
    if (serial := numeric.is_between(*_SPREADSHEET_DAYS)).all():
        refuse(table, name, serial, "it may be a spreadsheet's day number; format the column as 2024-05-18 07:00:03")
    if (year := numeric.is_between(*_YEARS)).all():
        refuse(table, name, year, 'it may be a year; write a whole date, or make the field a "number"')
    epochs = epoch_millis(numeric.to_numpy())
    result = pl.Series(name, epochs).cast(pl.Int64, strict=False)
    written = text.filter(result.is_null()).drop_nulls().unique(maintain_order=True)
    if len(written):
        try:
            millis = parse_dates(written)
        except AmbiguousDate as error:
            row = (text == error.text).arg_true()[0]
            raise table.error(row, name, "it may be day/month or month/day; write dates as 2024-05-18") from None
        result = result.fill_null(text.replace_strict(written, millis, default=None, return_dtype=pl.Int64))
    refuse(table, name, text.is_not_null() & ~result.is_between(EARLIEST, LATEST).fill_null(False), EXPECTED_TIME)
    return result


def feature_values(table: Table, field: Field) -> pl.Series:
    """Return a field's column as a request would send it, without the file's own way of writing numbers and dates."""
    if field.type == "number":
        return numbers(table, field.name)
    if field.type == "time":
        values, index = distinct(times(table, field.name))
        return pl.Series(field.name, [v if v is None else format_time(v) for v in values], pl.String).gather(index)
    return json_values(table.frame[field.name])


def json_values(column: pl.Series) -> pl.Series:
    """Return a column in a type that JSON has. Any other type, such as a date, becomes text."""
    scalar = column.dtype in (pl.Float64, pl.Boolean, pl.Categorical) or column.dtype.is_integer()
    return column if scalar or column.dtype.is_nested() else as_text(column)


def parse_feature(table: Table, field: Field) -> ParsedColumn:
    """Parse a field's column with the parser that serving uses, so that there is no train/serve skew."""
    values, index = distinct(feature_values(table, field))
    try:
        if field.type == "vector" and not field.size:  # the first vector sets the length of all
            sizes = (int(np.isfinite(parse(field, [value], strict=False)).sum()) for value in values)
            field = field.model_copy(update={"size": next(filter(None, sizes), 0)})
        return ParsedColumn(parse(field, values), index)
    except UnreadableValue as error:
        raise table.error(int(np.argmax(index == error.index)), field.name, str(error)) from None
