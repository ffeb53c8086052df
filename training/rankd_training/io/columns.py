"""A table's columns as ids, labels, numbers, times and feature values. A bad cell's error names its line."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.ids import MISSING_ID, record_key
from rankd.features.parsing import UnreadableValue, parse
from rankd.features.schema import Field
from rankd.features.times import EARLIEST, EXPECTED, LATEST, epoch_millis, format_time, parse_time
from rankd_training.io import files
from rankd_training.io.files import Table, as_text

Index = NDArray[np.signedinteger[Any]]

_AT_ONCE = 2_000_000  # rows
_BLANKS = ["", "nan", "null", "none", "na", "n/a", "#n/a", "nat", "\\n"]
_LABELS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "t": 1, "y": 1, "0": 0, "0.0": 0, "false": 0, "no": 0, "f": 0, "n": 0}
_POINT = r"(?-u)^[+-]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?$"  # 1,234.5
_COMMA = r"^[+-]?([0-9]{1,3}([. \u00a0\u202f][0-9]{3})+|[0-9]+)(,[0-9]+)?([eE][+-]?[0-9]+)?$"  # 1.234,5
_SPREADSHEET_DAYS = 25_569, 73_050  # 1970 to 2100
_YEARS, _EPOCHS = (1800, 2100), (1e8, 9e12)  # whole numbers of that size can only be seconds or milliseconds
_CLOCKS = ["", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p"]
_PLAIN_DATES = [
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y-%m-%d",
    "%d %B %Y",
    "%d-%B-%Y",
    "%d-%B-%y",
    "%B %d %Y",
    "%d.%m.%Y",
    "%d.%m.%y",
]
_DAY_FIRST = ["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y"]
_MONTH_FIRST = ["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"]


class ParsedColumn(NamedTuple):
    """A field's distinct values, parsed, and each row's index among them. Index 0 is the missing value."""

    values: NDArray[Any]
    codes: Index

    @property
    def present(self) -> NDArray[np.bool_]:
        """Of each row."""
        return np.asarray(self.is_value[self.codes])

    @property
    def is_value(self) -> NDArray[np.bool_]:
        """Of each distinct one."""
        first = self.values[:, 0]
        return np.asarray(first != MISSING_ID if first.dtype == np.uint64 else ~np.isnan(first))


def distinct(column: pl.Series) -> tuple[list[Any], Index]:
    """None and then the other distinct values in the order they appear, and each row's index among them."""
    if column.dtype.is_nested() or column.dtype == pl.Null:
        rows = column.to_frame("value").with_row_index("row")
        first, index = np.unique(rows.select(pl.col("row").min().over("value")).to_series(), return_inverse=True)
        return [None, *column.gather(first).to_list()], np.where(column.is_null(), 0, index + 1)
    column = json_values(column)
    values = pl.concat([column.clear(1), uniques(column).drop_nulls()])
    return values.to_list(), codes(column, values)


def uniques(column: pl.Series) -> pl.Series:
    """In the order they appear."""
    parts = [column.slice(start, _AT_ONCE).unique(maintain_order=True) for start in range(0, len(column), _AT_ONCE)]
    return parts[0] if len(parts) == 1 else pl.concat([column.clear(), *parts]).unique(maintain_order=True)


def codes(keys: pl.Series, values: pl.Series) -> Index:
    """The position of each key among the distinct values, or 0."""
    found = np.empty(len(keys), np.int32)
    if keys.dtype == pl.Categorical:
        numbers, own = keys.to_physical(), values.cast(pl.Categorical).to_physical()
        places = np.zeros(max(cast(int, part.max() or 0) for part in (numbers, own)) + 2, np.int32)
        places[own.drop_nulls()] = own.is_not_null().arg_true()
        for start in range(0, len(keys), _AT_ONCE):
            part = numbers.slice(start, _AT_ONCE).fill_null(len(places) - 1).to_numpy()
            found[start : start + _AT_ONCE] = places.take(part)
        return found
    numbered, step = values.to_frame("id").with_row_index("code"), max(_AT_ONCE, len(values))
    for start in range(0, len(keys), step):
        joined = keys.slice(start, step).to_frame("id").join(numbered, "id", "left", maintain_order="left")
        found[start : start + step] = joined["code"].fill_null(0)
    return found


def _once_each[**P](
    read: Callable[Concatenate[Table, str, P], pl.Series],
) -> Callable[Concatenate[Table, str, P], pl.Series]:
    """A reader of a column that works on the first row of each distinct value, which is also where an error is."""

    @wraps(read)
    def quick(table: Table, name: str, /, *arguments: P.args, **options: P.kwargs) -> pl.Series:
        column = table.frame[name]
        if len(column) < files.COMPACT_FROM or column.dtype.is_nested() or column.dtype.is_float():
            return read(table, name, *arguments, **options)
        if uniques(column.head(_AT_ONCE)).len() * 2 > min(len(column), _AT_ONCE):
            return read(table, name, *arguments, **options)
        index = codes(column, values := uniques(column))
        index[column.is_null()] = values.is_null().arg_max() or 0
        first = np.maximum.accumulate(index).searchsorted(np.arange(len(values), dtype=np.int32))
        return read(Table(column.to_frame(), table.sources).take(first), name, *arguments, **options).gather(index)

    return quick


def refuse(table: Table, name: str, bad: pl.Series | NDArray[np.bool_], expected: str) -> None:
    if bad.any():
        raise table.error(pl.Series(bad).arg_true()[0], name, expected)


def keys(table: Table, name: str, dtype: type[pl.DataType] = pl.String) -> pl.Series:
    """Ids in the spelling that the store uses."""
    values, index = distinct(table.frame[name])
    spelled: list[str | None] = []
    try:
        for value in values:
            spelled.append(record_key(value))
    except ValueError as error:
        refuse(table, name, index == len(spelled), str(error))
    return pl.Series(name, spelled, dtype).gather(index)


@_once_each
def labels(table: Table, name: str, blank: int | None = None) -> pl.Series:
    text = as_text(table.frame[name]).str.strip_chars().str.to_lowercase().str.replace(r"^([01])[.,]0+$", "$1")
    result = text.replace_strict(_LABELS, default=None, return_dtype=pl.Int8)
    if blank is not None:
        result = result.set(trimmed(text).is_null(), blank)
    refuse(table, name, result.is_null(), "a label must be 0/1, true/false or yes/no")
    return result


def trimmed(column: pl.Series) -> pl.Series:
    text = as_text(column).str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(_BLANKS).fill_null(False), None)


@_once_each
def numbers(table: Table, name: str) -> pl.Series:
    column = table.frame[name]
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        # By way of text, a float32 0.1 is the 0.1 that a request will send.
        result = (column.cast(pl.String) if column.dtype == pl.Float32 else column).cast(pl.Float64).fill_nan(None)
    else:
        text = trimmed(column).str.replace("(?i)^true$", "1").str.replace("(?i)^false$", "0")
        result = text.cast(pl.Float64, strict=False)
        if (unread := result.is_null() & text.is_not_null()).any():
            point, comma = (bool((text.str.contains(p) | (~unread & (p == _POINT))).all()) for p in (_POINT, _COMMA))
            if point == comma:
                ambiguous = "its comma may mark decimals or thousands; write numbers as 1234.5"
                readable = text.str.contains(_POINT) | text.str.contains(_COMMA)
                refuse(table, name, unread & ~readable, "expected a number")
                refuse(table, name, unread, ambiguous)
            text = text.str.replace_all(",", "") if point else text.str.replace_all(r"[.\s]", "").str.replace(",", ".")
            result = text.cast(pl.Float64)
    refuse(table, name, result.is_infinite(), "expected a finite number")
    return result


@_once_each
def times(table: Table, name: str, *, hours: bool = False) -> pl.Series:
    """UTC milliseconds. With `hours`, YYMMDDHH is read too, which a request could not send."""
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
    if len(written := text.filter(result.is_null()).drop_nulls().unique(maintain_order=True)):
        millis = _written_times(written)
        if isinstance(millis, str):
            refuse(table, name, text == millis, "it may be day/month or month/day; write dates as 2024-05-18")
        result = result.fill_null(text.replace_strict(written, millis, default=None, return_dtype=pl.Int64))
    refuse(table, name, text.is_not_null() & ~result.is_between(EARLIEST, LATEST).fill_null(False), EXPECTED)
    return result


def _written_times(texts: pl.Series) -> pl.Series | str:
    """The times, null where unreadable; or a text whose meaning the whole column leaves open."""

    def iso(text: str) -> int | None:
        with suppress(ValueError):
            return parse_time(text.removesuffix(" UTC"))
        return None

    def spelled(dates: list[str]) -> pl.Series:
        text = pl.lit(texts).str.replace_all(r",?\s+", " ")
        tries = (text.str.to_datetime(d + c, time_unit="ms", strict=False) for d in dates for c in _CLOCKS)
        # %Y would take "24" for the year 24
        return pl.select(pl.coalesce(pl.when(t.dt.year() > 1000).then(t.dt.epoch("ms")) for t in tries)).to_series()

    result = pl.Series(map(iso, texts), dtype=pl.Int64)
    if result.has_nulls():
        result = result.fill_null(spelled(_PLAIN_DATES))
    if not result.has_nulls():
        return result
    day_first, month_first = result.fill_null(spelled(_DAY_FIRST)), result.fill_null(spelled(_MONTH_FIRST))
    if not day_first.has_nulls() and not month_first.has_nulls() and (day_first != month_first).any():
        return str(texts.filter(day_first != month_first)[0])
    return min(day_first, month_first, key=pl.Series.null_count)


def feature_values(table: Table, field: Field) -> pl.Series:
    """The column as a request would send it: the file's way of writing numbers and dates is gone."""
    if field.type == "number":
        return numbers(table, field.name)
    if field.type == "time":
        values, index = distinct(times(table, field.name))
        return pl.Series(field.name, [v if v is None else format_time(v) for v in values], pl.String).gather(index)
    return json_values(table.frame[field.name])


def json_values(column: pl.Series) -> pl.Series:
    scalar = column.dtype in (pl.Float64, pl.Boolean, pl.Categorical) or column.dtype.is_integer()
    return column if scalar or column.dtype.is_nested() else as_text(column)


def feature(table: Table, field: Field) -> ParsedColumn:
    values, index = distinct(feature_values(table, field))
    try:
        if field.type == "vector" and not field.size:  # the first one sets the length
            sizes = (int(np.isfinite(parse(field, [value], strict=False)).sum()) for value in values)
            field = field.model_copy(update={"size": next(filter(None, sizes), 0)})
        return ParsedColumn(parse(field, values), index)
    except UnreadableValue as error:
        raise table.error(int(np.argmax(index == error.index)), field.name, str(error)) from None
