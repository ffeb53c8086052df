"""`rankd load`: put the files' users, items, histories and counters in the store."""

import asyncio

from rankd.clock import Clock, system_clock
from rankd.settings import JOURNAL_MB
from rankd.store import open_store
from rankd.store.counting import Counters
from rankd.store.records import Kind
from rankd_training.config import Config
from rankd_training.data.log import read_log
from rankd_training.data.records import counter_states, current_records, entries, latest_clicks, writes
from rankd_training.progress import Progress

_ROWS_AT_ONCE = 10_000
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
        ids, states = counter_states(log, clock())
    counts = {"items": 0, "users": 0, "superseded": 0, "clicks": len(clicks), "new_clicks": 0, "counters": len(ids)}
    store = open_store(location, clock, journal_mb)
    try:
        await store.changes(None)  # checks the store's format
        with progress.bar("Loading", len(clicks) + len(ids) + sum(map(len, records.values()))) as advance:
            for kind, frame in records.items():
                for part in frame.iter_slices(_ROWS_AT_ONCE):
                    stored = await store.write(kind, list(writes(part)))
                    counts[f"{kind}s"] += stored
                    counts["superseded"] += len(part) - stored
                    advance(len(part))
            for part in clicks.iter_slices(_ROWS_AT_ONCE):
                counts["new_clicks"] += await store.add_clicks(list(entries(part)))
                advance(len(part))
            counters = Counters(store)
            await counters.count_by(config.counted())
            for start in range(0, len(ids), _ROWS_AT_ONCE):
                await counters.load(some := ids[start : start + _ROWS_AT_ONCE], states[start : start + _ROWS_AT_ONCE])
                advance(len(some))
            await counters.catch_up()
    finally:
        await store.close()
    return counts
