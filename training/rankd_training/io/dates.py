"""Dates as people and spreadsheets write them, such as `18 May 2024` and `05/18/2024 7:00 PM`."""

from contextlib import suppress

import polars as pl

from rankd.features.times import parse_time

_CLOCKS = ["", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p"]
_UNAMBIGUOUS = [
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


class AmbiguousDate(Exception):
    """A whole column can be read both as day/month and as month/day. `text` is a date on which the two differ."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.text = text


def parse_dates(texts: pl.Series) -> pl.Series:
    """Return each text's time in UTC milliseconds, or null where it cannot be read.

    The column as a whole decides between day/month and month/day: the order that reads more of its dates wins.
    """
    millis = pl.Series(map(_parse_iso, texts), dtype=pl.Int64)
    if millis.has_nulls():
        millis = millis.fill_null(_parse_with(texts, _UNAMBIGUOUS))
    if not millis.has_nulls():
        return millis
    day_first = millis.fill_null(_parse_with(texts, _DAY_FIRST))
    month_first = millis.fill_null(_parse_with(texts, _MONTH_FIRST))
    if not day_first.has_nulls() and not month_first.has_nulls() and (day_first != month_first).any():
        raise AmbiguousDate(texts.filter(day_first != month_first)[0])
    return min(day_first, month_first, key=pl.Series.null_count)


def _parse_iso(text: str) -> int | None:
    with suppress(ValueError):
        return parse_time(text.removesuffix(" UTC"))
    return None


def _parse_with(texts: pl.Series, date_formats: list[str]) -> pl.Series:
    """Read each text by the first of the formats that fits it, with or without a time of day."""
    text = pl.lit(texts).str.replace_all(r",?\s+", " ")
    formats = [date + clock for date in date_formats for clock in _CLOCKS]
    tries = (text.str.to_datetime(layout, time_unit="ms", strict=False) for layout in formats)
    # %Y would read "24" as the year 24, so such a result is dropped.
    return pl.select(pl.coalesce(pl.when(t.dt.year() > 1000).then(t.dt.epoch("ms")) for t in tries)).to_series()
