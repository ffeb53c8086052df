"""Long work on the event loop, cut into slices between which other requests run.

A thread would not help: pydantic, msgspec and the tokeniser all hold the interpreter's lock.
"""

import asyncio
from collections.abc import Iterable, Iterator

import numpy as np

_TURNS = 6


async def give_way() -> None:
    """A ranking takes several turns of the loop. If only one passed here, it would wait for a slice in each."""
    for _ in range(_TURNS):
        await asyncio.sleep(0)


def slices(sizes: Iterable[int], most: int) -> Iterator[slice]:
    """Runs of entries whose sizes add up to `most` at most. A larger entry has a slice to itself."""
    ends, start = np.fromiter(sizes, np.int64).cumsum(), 0
    while start < len(ends):
        stop = max(start + 1, int(ends.searchsorted(most + (ends[start - 1] if start else 0), "right")))
        yield slice(start, stop)
        start = stop
