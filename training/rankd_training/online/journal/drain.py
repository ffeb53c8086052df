"""Draining: moving the journal's entries from the store's streams to the files.

`drain` copies the entries and `trim` removes them from the store afterwards, so the store gives up only what is on disk
and has been counted.
"""

import asyncio
from collections.abc import Collection

import polars as pl

from rankd.store.event_types import EventTypes
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import RANKINGS, STREAMS, Cursor, encode_lines
from rankd.store.online_counters import OnlineCounters
from rankd_training.online.journal.clock_repair import repair_arrivals, rewind_watermark
from rankd_training.online.journal.deletions import purge_deleted_users, record_deletions
from rankd_training.online.journal.files import COLUMNS, NO_ENTRIES, JournalFiles
from rankd_training.online.journal.recovery import mark_recovery_up_to_date, set_aside_lost_contents
from rankd_training.samples.attribution import event_role

SETTLING = 0.5  # seconds to wait for the workers, which write their logs of rankings in batches
_PAGE_BYTES = 1_000_000  # how much of each stream one read asks for
_BATCH_BYTES = 100_000_000  # how much JSON is gathered in memory before it is written


async def drain(
    store: FeatureStore, files: JournalFiles, counter_fields: Collection[str], user_namespaces: Collection[str] = ()
) -> None:
    """Copy the store's new entries to the files, move the watermark up to now, and purge deleted users.

    `user_namespaces` come from `user_id_namespaces`. Without them, deleted users' embeddings are never removed.
    """
    counters = OnlineCounters(store)
    state = files.state
    now = store.clock()
    await asyncio.sleep(SETTLING)
    await rewind_watermark(store, files, now)
    state.counted = await counters.add_counted_fields(counter_fields)
    await counters.catch_up()
    await store.deletions.upgrade()

    is_first_drain = state.cursor is None
    await _copy_entries(store, files)
    if state.stale:
        await _copy_contents(store, counters, files, files.first_event(0, now) if is_first_drain else None)
    state.complete = max(state.complete, now)
    files.commit()

    # What must outlast the store is saved first, because the purge removes the entries that it comes from.
    set_aside_lost_contents(files)
    record_deletions(files, user_namespaces)
    mark_recovery_up_to_date(files)
    purge_deleted_users(files)


async def trim(store: FeatureStore, files: JournalFiles) -> None:
    """Remove from the store the entries that have been both drained and counted.

    The files must be in their lasting place first: a state that lives in S3 must have been pushed.
    """
    counted = (await OnlineCounters(store).state()).cursor
    drained = files.state.cursor
    assert drained is not None
    limits = counted.offsets if counted and counted.epoch == drained.epoch else {}
    offsets = {stream: min(offset, limits.get(stream, offset)) for stream, offset in drained.offsets.items()}
    await store.backend.trim(drained.epoch, offsets)


async def _copy_entries(store: FeatureStore, files: JournalFiles) -> None:
    """Copy all that the streams hold now. If one has dropped its oldest entries, the others are still copied whole."""
    state = files.state
    types = (await OnlineCounters(store).state()).types
    cursor = await _cursor_after_setback(store, state.cursor)
    # A stream that is read again from its start repeats entries that the files have, up to the watermark.
    drained_until = 0 if cursor == state.cursor else state.complete
    if drained_until:
        state.stale = True
        state.gaps += 1

    def parsed(lines: bytearray) -> pl.DataFrame:
        return _with_roles(_parse_lines(lines, store.clock(), state.complete, drained_until), types)

    lines = bytearray()
    emptied = False  # whether `lines` are the first since the store was emptied
    goal: Cursor | None = None  # where the streams ended at the first read; writers may never let them run dry
    while True:
        page = await store.read(STREAMS, cursor, _PAGE_BYTES)
        if page.emptied and goal:  # It was emptied during this drain, so the lines so far belong to its old contents.
            _commit_batch(files, parsed(lines), cursor)
            lines, goal = bytearray(), None
        goal = goal or page.end
        emptied = emptied or page.emptied
        cursor = page.next
        state.gaps += bool(page.gaps)
        state.stale |= bool(page.gaps - {RANKINGS})  # Rankings change nothing in the store.
        lines += page.lines
        done = all(cursor.offsets[stream] >= goal.offsets[stream] for stream in STREAMS)
        if done or len(lines) > _BATCH_BYTES:
            state.complete += emptied  # The new contents must not share a moment with the old ones.
            entries = parsed(lines)
            if emptied:
                state.resets.append(entries.select(pl.min("at")).item() or max(state.complete, store.clock()))
            _commit_batch(files, entries, cursor)
            lines, emptied = bytearray(), False
        if done:
            return


async def _cursor_after_setback(store: FeatureStore, cursor: Cursor | None) -> Cursor | None:
    """Move the cursor to the start of each stream that a backup or a failover has set back to before it."""
    if cursor is None:
        return None
    epoch, chunks = await store.backend.chunks(cursor.offsets, 1)
    set_back = [stream for stream, offset in cursor.offsets.items() if chunks[stream].start < offset]
    return Cursor(epoch, cursor.offsets | dict.fromkeys(set_back, 0)) if epoch == cursor.epoch else cursor


async def _copy_contents(
    store: FeatureStore, counters: OnlineCounters, files: JournalFiles, backlog_from: int | None
) -> None:
    """Copy all that the store holds, as a reset. After a gap, the earlier entries no longer add up to it.

    If the very first drain meets a gap, the files know nothing of the users and items in the events that were waiting.
    The records are then also written just before `backlog_from`, the first of those events, with the history entries
    from before it. The counters are not, because they hold the backlog's own clicks, which would leak its labels.
    """
    state = files.state
    now = max(store.clock(), state.complete, files.last_arrival() + 1)

    def add(lines: bytearray) -> None:
        entries = _parse_lines(lines, now, state.complete).with_columns(at=pl.lit(now, pl.Int64))
        _add_batch(files, entries)
        if backlog_from:
            known_then = pl.col("kind").is_in(["user", "item"]) | (pl.col("timestamp") < backlog_from)
            earlier = entries.filter(known_then, pl.col("data").is_not_null())
            files.add(earlier.with_columns(at=pl.lit(backlog_from - 1, pl.Int64)))

    lines = bytearray()
    for source in (counters.contents(), store.contents()):
        async for part in source:
            lines += encode_lines(part)
            if len(lines) > _BATCH_BYTES:
                add(lines)
                lines.clear()
    add(lines)
    state.resets.append(now)
    state.stale = False
    state.complete = now
    files.commit()


def _parse_lines(lines: bytearray, now: int, watermark: int, since: int = 0) -> pl.DataFrame:
    """Turn the store's JSON lines into the files' columns, leaving out the entries that arrived before `since`."""
    if not lines:
        return NO_ENTRIES
    entries = pl.read_ndjson(bytes(lines), schema=COLUMNS).filter(pl.col("at") >= since)
    is_counts = pl.col("kind") == "counts"
    return repair_arrivals(entries, now, watermark).with_columns(
        state=pl.when(is_counts).then("data").str.json_decode(COLUMNS["state"]),
        data=pl.when(~is_counts).then("data"),
    )


def _with_roles(entries: pl.DataFrame, types: EventTypes) -> pl.DataFrame:
    """Replace each event's type, which is the backend's word, with its role: impression, click or a label's name."""
    is_event = pl.when(kind="event")
    return entries.with_columns(
        type=is_event.then(event_role(types)).otherwise("type"), sent_type=is_event.then("type")
    )


def _add_batch(files: JournalFiles, entries: pl.DataFrame) -> None:
    """Write the entries, and queue the users whom they delete for the purge."""
    files.add(entries)
    tombstones = entries.filter(pl.col("data").is_null(), kind="user")
    files.state.deleted.update(tombstones.select("user", "at").iter_rows())


def _commit_batch(files: JournalFiles, entries: pl.DataFrame, cursor: Cursor | None) -> None:
    """Commit the entries together with the cursor that follows them, so that each is drained exactly once."""
    _add_batch(files, entries)
    files.state.cursor = cursor
    files.commit()
