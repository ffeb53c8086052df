"""`rankd load`: put the files' users, items, histories and counters in the store."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from rankd.clock import Clock, system_clock
from rankd.settings import JOURNAL_MB
from rankd.store import open_store
from rankd.store.backend import together
from rankd.store.contract import BATCH, Store
from rankd.store.counting import Counters
from rankd.store.records import Kind
from rankd_training.config import Config
from rankd_training.data.log import read_log
from rankd_training.data.records import as_json, counter_states, current_records, entries, latest_clicks
from rankd_training.journal.announce import announce
from rankd_training.progress import Progress

_WRITERS, _COUNTING_STEP = 3, 500_000
_KINDS: tuple[Kind, ...] = ("item", "user")


def load(
    config: Config,
    location: str,
    progress: Progress | None = None,
    clock: Clock = system_clock,
    journal_mb: float = JOURNAL_MB,
) -> dict[str, int]:
    """Every file is read and checked before the first write. Returns what `rankd load --json` prints."""
    return asyncio.run(_load(config, location, progress or Progress(quiet=True), clock, journal_mb))


async def _load(config: Config, location: str, progress: Progress, clock: Clock, journal_mb: float) -> dict[str, int]:
    with progress.bar("Reading"):
        log = read_log(config, lenient=True)
        records, clicks = {kind: current_records(log, kind, clock()) for kind in _KINDS}, latest_clicks(log)
        ids, _, states = counter_states(log, clock())
        del log
    store, total = open_store(location, clock, journal_mb), sum(map(len, records.values()))
    try:
        await store.changes(None)  # checks the store's format
        with progress.bar("Loading", len(clicks) + len(ids) + total) as advance, _without_collector():
            items, users = [await _put(store, kind, frame, advance) for kind, frame in records.items()]
            new_clicks = await _in_parts(clicks, lambda part: store.add_clicks(entries(part)), advance)
            counters = Counters(store)
            await announce(store, config)
            await _in_parts(np.arange(len(ids)), lambda part: counters.load(ids[part], states[part]), advance)
            await counters.catch_up(step=_COUNTING_STEP)
            await store.mark_filled()
    finally:
        await store.close()
    counts = {"items": items, "users": users, "superseded": total - items - users}
    return counts | {"clicks": len(clicks), "new_clicks": new_clicks, "counters": len(ids)}


async def _put(store: Store, kind: Kind, records: pl.DataFrame, advance: Callable[[int], None]) -> int:
    def put(part: pl.DataFrame) -> Awaitable[int]:
        return store.put_encoded(kind, *(column.to_list() for column in part))

    return sum([await _in_parts(as_json(some), put, advance) for some in records.iter_slices(100 * BATCH)])


async def _in_parts(rows: Any, write: Callable[[Any], Awaitable[int]], advance: Callable[[int], None]) -> int:
    """The sum of the writes' counts. While the store takes one part, the next ones are made ready."""
    starts = iter(range(0, len(rows), BATCH))

    async def writer() -> int:
        count = 0
        for start in starts:
            count += await write(part := rows[start : start + BATCH])
            advance(len(part))
        return count

    return sum(await together([writer() for _ in range(_WRITERS)]))


@contextmanager
def _without_collector() -> Iterator[None]:
    """A part makes many thousands of containers and no cycle, and the collector would walk them again and again."""
    before = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
