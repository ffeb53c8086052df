"""The time by which a SQLite store's rows expire.

A Redis server has one clock. Here each process would bring its own, and one that is a year ahead would expire every
row. So the store's time follows the machine's uptime, which all its processes share and nobody sets.
"""

import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from rankd.clock import DAY, system_clock

TABLE = "CREATE TABLE IF NOT EXISTS clock (one INTEGER PRIMARY KEY, now INTEGER, wall INTEGER, boot TEXT, up INTEGER)"

# A store without a clock tells the time of its last write through the TTLs with which it was written.
_LAST_WRITE = f"""
SELECT max(expires - {DAY} * CASE space WHEN 'seen' THEN 1 WHEN 'user' THEN 30 WHEN 'item' THEN 30 WHEN 'click' THEN 180
    WHEN 'alias' THEN 360 ELSE 90 END) FROM records WHERE expires IS NOT NULL
"""
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class StoreClock:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._boot, self._shift, wall = "", 0, system_clock()
        with suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            # This is 0 unless a library such as libfaketime shifts this process's clocks.
            self._shift = 1000 * round(float(Path("/proc/uptime").read_text().split()[0]) - time.clock_gettime(_UPTIME))
        has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'clock'").fetchall()
        saved = has_table and db.execute("SELECT now, wall, boot, up FROM clock").fetchall()
        up = self._uptime()
        if saved:
            ((then, then_wall, boot, then_up),) = saved
            same_boot = boot == self._boot and up >= then_up
            now = then + (up - then_up if same_boot else min(max(0, wall - then_wall), up))
        else:
            now = min(wall, db.execute(_LAST_WRITE).fetchall()[0][0] or wall)
        self._offset: int = now - up

    def __call__(self) -> int:
        return self._offset + self._uptime()

    def save(self, db: sqlite3.Connection) -> None:
        row = self._offset + (up := self._uptime()), system_clock(), self._boot, up
        db.execute("INSERT OR REPLACE INTO clock VALUES (1, ?, ?, ?, ?)", row)

    def _uptime(self) -> int:
        return time.clock_gettime_ns(_UPTIME) // 1_000_000 + self._shift
