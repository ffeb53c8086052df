"""Cooperative scheduling: long work on the event loop is cut into slices, and other requests run between them.

A thread would not help, because pydantic, msgspec and the tokeniser all hold the GIL.
"""

import asyncio
from collections.abc import Iterable, Iterator

import numpy as np

_TURNS = 6


async def yield_to_event_loop() -> None:
    """Let other requests run for several turns of the event loop.

    A ranking takes several turns. If only one passed here, the ranking would wait for another slice in each of them.
    """
    for _ in range(_TURNS):
        await asyncio.sleep(0)


def slices(sizes: Iterable[int], limit: int) -> Iterator[slice]:
    """Split entries into consecutive slices whose sizes add up to at most `limit`. A larger entry gets its own."""
    ends = np.fromiter(sizes, np.int64).cumsum()
    start = 0
    while start < len(ends):
        size_before = ends[start - 1] if start else 0
        stop = max(start + 1, int(ends.searchsorted(size_before + limit, "right")))
        yield slice(start, stop)
        start = stop
