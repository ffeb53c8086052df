"""Converting between times as users write them and milliseconds since the epoch, in UTC."""

import re
from datetime import UTC, date, datetime, timedelta

import numpy as np
from numpy.typing import NDArray

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EXPECTED_TIME = "expected ISO 8601, such as 2024-05-18T07:00:03Z, or epoch seconds or milliseconds"
LATEST = 253_402_300_799_999  # the end of year 9999
EARLIEST = -62_135_596_800_000  # the start of year 1
# This matches dates such as 20240518 and 20240518070003. As epoch numbers they would fall in 1970 and after 2500.
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(?:(\d\d)(\d\d)(\d\d))?(?:\.0)?")


def epoch_millis(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert epoch seconds, milliseconds, microseconds or nanoseconds to milliseconds.

    A number's size tells its unit: 1e11 is the year 1973 in milliseconds, but 5138 in seconds.
    """
    unit = np.searchsorted([1e11, 1e14, 1e17], np.abs(numbers), side="right")
    return np.asarray(np.floor(numbers * np.array([1e3, 1, 1e-3, 1e-6])[unit] + 0.004))  # 0.004 absorbs rounding


def parse_time(value: object) -> int:
    """Read ISO 8601, an epoch number or a date as epoch milliseconds. A time without a zone is in UTC."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | date):
        raise ValueError(EXPECTED_TIME)
    try:
        if isinstance(value, date):
            return parse_time(value.isoformat())
        if digits := _COMPACT_DATE.fullmatch(str(value).strip()):
            return parse_time("{}-{}-{}T{}:{}:{}".format(*digits.groups("00")))
        try:
            millis = int(epoch_millis(np.array(float(value))))
        except ValueError:
            moment = datetime.fromisoformat(str(value).strip().upper())
            millis = (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1)
    except ValueError, OverflowError:
        raise ValueError(EXPECTED_TIME) from None
    if not EARLIEST <= millis <= LATEST:
        raise ValueError(EXPECTED_TIME)
    return millis


def format_time(millis: int) -> str:
    """Write epoch milliseconds as ISO 8601 in UTC."""
    return (EPOCH + timedelta(milliseconds=millis)).isoformat(timespec="milliseconds").replace("+00:00", "Z")
