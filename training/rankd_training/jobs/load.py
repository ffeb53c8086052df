"""`rankd load`: backfill the feature store with the data files' users, items, histories and counters."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from rankd.clock import Clock, system_clock
from rankd.settings import JOURNAL_MB
from rankd.store.backend import gather_all
from rankd.store.backfill.counter_ledger import BULK_STEP_BYTES, CounterLoad, in_spans, read_ledger
from rankd.store.backfill.coverage import merge_spans
from rankd.store.backfill.history_dedup import drop_stored_duplicates
from rankd.store.feature_store import BATCH, FeatureStore
from rankd.store.online_counters import OnlineCounters
from rankd.store.records import RECORD_KINDS, RecordKind
from rankd.store.session import store_session
from rankd_training.config import Config
from rankd_training.online.announce import announce
from rankd_training.online.journal.deletions import mark_deletions, read_deletions
from rankd_training.progress import Progress
from rankd_training.samples.backfill import (
    EventCounts,
    FileRecords,
    as_history_entries,
    as_json,
    batches_by_user,
    check_limits,
    current_records,
    latest_entries,
    latest_impressions,
    matching_window,
)
from rankd_training.samples.data_files import read_log

_WRITERS = 3  # batches in flight at a time

Advance = Callable[[int], None]  # moves a progress bar on


def load(
    config: Config,
    location: str,
    progress: Progress | None = None,
    clock: Clock = system_clock,
    journal_mb: float = JOURNAL_MB,
    state: Path | None = None,
) -> dict[str, int]:
    """Merge the files into the store at `location`, and return the counts that `rankd load --json` prints.

    A load is idempotent, and every file is read and checked before its first write.
    `state` is the trainer's folder, whose journal knows the deletions that an emptied store has forgotten.
    """
    journal = (state or config.path.parent / ".rankd") / "journal"
    return asyncio.run(_load(config, location, progress or Progress(quiet=True), clock, journal_mb, journal))


async def _load(
    config: Config, location: str, progress: Progress, clock: Clock, journal_mb: float, journal: Path
) -> dict[str, int]:
    with progress.bar("Reading"):
        log = read_log(config, lenient=True)
        records = [(kind, part) for kind in RECORD_KINDS for part in current_records(log, kind, clock())]
        for kind, part in records:
            check_limits(log, kind, part.rows)
        clicks, impressions = latest_entries(log.clicks()), latest_impressions(log)
        events = EventCounts(log, clock())
        deleted = read_deletions(journal)
        del log  # This frees the files' tables before the writes begin.
    total = sum(len(part.rows) for _, part in records)
    counts = {"items": 0, "users": 0}
    async with store_session(location, clock, journal_mb) as store:
        await store.changes(None)  # This checks the store's format.
        work = total + len(clicks) + len(impressions) + len(events.all.ids)
        with progress.bar("Loading", work) as advance, without_collector():
            await mark_deletions(store, deleted)
            # Waiting events are counted first, because a large load can push them out of their streams.
            await OnlineCounters(store).catch_up(step=BULK_STEP_BYTES)
            for kind, part in records:
                counts[f"{kind}s"] += await _put_records(store, kind, part, advance)
            new_clicks = await _add_histories(store, clicks, matching_window(config), advance)
            await _add_histories(store, impressions, matching_window(config), advance)
            await announce(store, config)
            await load_counters(store, events, advance)
            await store.mark_filled()
    counts["superseded"] = total - sum(counts.values())
    return counts | {"clicks": len(clicks), "new_clicks": new_clicks, "counters": len(events.all.ids)}


async def load_counters(store: FeatureStore, events: EventCounts, advance: Advance) -> None:
    """Add the files' events to the counters, except those that the store's ledger shows to be counted already."""
    ledger = await read_ledger(store, events.all.ids)
    if events.span:
        work = CounterLoad(ledger, await store.coverage.read(), events.span)
        ids, _, states = events.all if work.takes_all else events.filtered(work.takes)
        await work.write(store, ids, states, advance)


async def _put_records(store: FeatureStore, kind: RecordKind, records: FileRecords, advance: Advance) -> int:
    """Write the records, and count those for which the store now holds all of the files' values."""

    def put(part: pl.DataFrame) -> Awaitable[int]:
        keys, features, times, dated = (column.to_list() for column in part)
        return store.load_records(kind, keys, features, times, dated, records.columns)

    count = 0
    for rows in records.rows.iter_slices(100 * BATCH):  # Only this many are held as JSON at a time.
        count += await _write_concurrently(as_json(rows).iter_slices(BATCH), put, advance)
    return count


async def _add_histories(store: FeatureStore, clicks: pl.DataFrame, window: int, advance: Advance) -> int:
    """Add the clicks to their users' histories, and count those that are new.

    A click from a time when the service received events may be stored already, under another deduplication key.
    """
    covered = await store.coverage.read()
    spans = merge_spans([*covered.live, *covered.unknown])

    async def add(part: pl.DataFrame) -> int:
        entries = as_history_entries(part)
        if maybe_stored := [entries[k] for k in np.flatnonzero(in_spans(part["time"].to_numpy(), spans))]:
            entries = await drop_stored_duplicates(store, entries, maybe_stored, window)
        return await store.add_history_entries(entries)

    return await _write_concurrently(batches_by_user(clicks), add, advance)


async def _write_concurrently(
    parts: Iterator[pl.DataFrame], write: Callable[[pl.DataFrame], Awaitable[int]], advance: Advance
) -> int:
    """Write the parts and sum the writes' counts. While the store takes one part, the next ones are prepared."""

    async def writer() -> int:
        count = 0
        for part in parts:
            count += await write(part)
            advance(len(part))
        return count

    return sum(await gather_all([writer() for _ in range(_WRITERS)]))


@contextmanager
def without_collector() -> Iterator[None]:
    """Let Python's garbage collector run only rarely.

    A batch makes many thousands of containers and no cycle, and the collector would walk them again and again.
    """
    before = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
