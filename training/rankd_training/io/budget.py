"""A limit on the memory that reading a table may take.

Readers check it before each large allocation, because running out cannot be caught: polars aborts when it gets no
memory, and a container is simply killed.
"""

from pathlib import Path

import polars as pl

from rankd.errors import RankdError
from rankd.memory import free_memory

CELL_BYTES = 16  # polars keeps this much for each cell of text, even an empty one
ROW_BYTES = 24  # every command needs at least this much for each row


class MemoryBudget:
    """All the files of one table may take half of the free memory. The other half is for the work on its rows."""

    def __init__(self) -> None:
        self.limit = free_memory() // 2
        self._taken = 0

    def require(self, path: Path, size: int) -> None:
        """Refuse the file unless this many more bytes fit."""
        if self._taken + size > self.limit:
            raise self.refusal(path)

    def take(self, path: Path, rows: pl.DataFrame) -> None:
        """Charge the budget for rows that stay in memory."""
        size = frame_bytes(rows)
        self.require(path, size)
        self._taken += size

    def refusal(self, path: Path) -> RankdError:
        """Return the error for a file that does not fit."""
        return RankdError(
            f"{path} is too large to read: the files of a table may take {self.limit / 1e6:,.0f} MB once unpacked, "
            "which is half of this process's free memory. Use fewer rows or columns, or give rankd more memory."
        )


def frame_bytes(rows: pl.DataFrame) -> int:
    """Estimate a frame's memory, with the fixed cost of each cell of text, which polars' estimate leaves out."""
    return int(rows.estimated_size()) + CELL_BYTES * len(rows) * rows.dtypes.count(pl.String())
