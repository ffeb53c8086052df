"""The clock by which a SQLite store's TTLs expire.

A Redis server has one clock. With SQLite each process would bring its own, and one that is a year ahead would expire
every row. The store's time therefore advances with the machine's uptime, which all processes share and nobody sets.
"""

import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from rankd.clock import DAY, system_clock

# The one row holds the store's time when it was last saved, with the wall clock, boot id and uptime of that moment.
TABLE = "CREATE TABLE IF NOT EXISTS clock (one INTEGER PRIMARY KEY, now INTEGER, wall INTEGER, boot TEXT, up INTEGER)"

# A store from an earlier release has no clock table. Its last write is dated by each row's expiry minus its TTL.
_LAST_WRITE = f"""
SELECT max(expires - {DAY} * CASE space WHEN 'seen' THEN 1 WHEN 'user' THEN 30 WHEN 'item' THEN 30 WHEN 'click' THEN 180
    WHEN 'alias' THEN 360 ELSE 90 END) FROM records WHERE expires IS NOT NULL
"""
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class StoreClock:
    """A callable that returns the store's time in milliseconds. It continues from the time that was last saved."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._boot_id = ""
        self._uptime_shift = 0
        wall = system_clock()
        with suppress(OSError):  # only Linux has these files
            self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            kernel_uptime = float(Path("/proc/uptime").read_text().split()[0])
            # The shift is 0 unless a library such as libfaketime moves this process's clocks.
            self._uptime_shift = 1000 * round(kernel_uptime - time.clock_gettime(_UPTIME))
        has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'clock'").fetchall()
        saved = has_table and db.execute("SELECT now, wall, boot, up FROM clock").fetchall()
        uptime = self._uptime()
        if saved:
            ((saved_time, saved_wall, saved_boot_id, saved_uptime),) = saved
            if saved_boot_id == self._boot_id and uptime >= saved_uptime:
                now = saved_time + uptime - saved_uptime
            else:  # after a reboot, the wall clock is trusted for no more than the machine's uptime
                now = saved_time + min(max(0, wall - saved_wall), uptime)
        else:
            now = min(wall, db.execute(_LAST_WRITE).fetchall()[0][0] or wall)
        self._offset: int = now - uptime

    def __call__(self) -> int:
        return self._offset + self._uptime()

    def save(self, db: sqlite3.Connection) -> None:
        uptime = self._uptime()
        row = self._offset + uptime, system_clock(), self._boot_id, uptime
        db.execute("INSERT OR REPLACE INTO clock VALUES (1, ?, ?, ?, ?)", row)

    def _uptime(self) -> int:
        return time.clock_gettime_ns(_UPTIME) // 1_000_000 + self._uptime_shift
