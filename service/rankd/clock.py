"""Time is UTC milliseconds, from one clock that tests replace."""

import time
from collections.abc import Callable

Clock = Callable[[], int]

MINUTE = 60_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR


def system_clock() -> int:
    return time.time_ns() // 1_000_000
