"""Clocks. Every time in rankd is in UTC milliseconds, and comes from a `Clock` that tests and the demo can replace."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from rankd.errors import RankdError

Clock = Callable[[], int]

MINUTE = 60_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR


def system_clock() -> int:
    return time.time_ns() // 1_000_000


def read_clock(file: Path | None) -> Clock:
    """Return the system clock, or the accelerated clock that the processes of a simulation share through `file`."""
    if file is None:
        return system_clock
    try:
        origin, speed = map(int, json.loads(file.read_text()))
    except OSError, ValueError, TypeError:
        raise RankdError(f"RANKD_CLOCK: {file} is not a clock that `rankd demo` wrote.") from None
    return lambda: origin + (time.time_ns() - origin * 1_000_000) * speed // 1_000_000


def write_clock(file: Path, speed: int) -> None:
    """Write the file for a clock that starts now and runs `speed` times as fast as real time."""
    file.write_text(json.dumps([system_clock(), speed]))
