"""The memory that reading a table may take.

It is checked ahead of each large allocation: polars aborts when it gets no memory, and a container is simply killed.
"""

from pathlib import Path

import polars as pl

from rankd.errors import RankdError
from rankd.memory import free_memory

CELL_BYTES = 16  # polars keeps this much for each cell of text, even an empty one
ROW_BYTES = 24  # the least that any command needs for each row


class MemoryBudget:
    """Half of the free memory, for all the files of one table. The other half is for the work on its rows."""

    def __init__(self) -> None:
        self.limit, self._taken = free_memory() // 2, 0

    def require(self, path: Path, size: int) -> None:
        """Refuse the file unless this many more bytes fit."""
        if self._taken + size > self.limit:
            raise self.refusal(path)

    def take(self, path: Path, rows: pl.DataFrame) -> None:
        """Count rows that stay in memory."""
        self.require(path, size := frame_bytes(rows))
        self._taken += size

    def refusal(self, path: Path) -> RankdError:
        return RankdError(
            f"{path} is too large to read: the files of a table may take {self.limit / 1e6:,.0f} MB once unpacked, "
            "which is half of this process's free memory. Use fewer rows or columns, or give rankd more memory."
        )


def frame_bytes(rows: pl.DataFrame) -> int:
    return int(rows.estimated_size()) + CELL_BYTES * len(rows) * rows.dtypes.count(pl.String())
