"""Moving the journal from the store to its files. The store gives up only what is on disk and has been counted."""

import asyncio
from collections.abc import Collection

import polars as pl

from rankd.store.counting import OnlineCounters
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import RANKINGS, STREAMS, Cursor, encode_lines
from rankd_training.online.journal.clocks import arrivals, rewind
from rankd_training.online.journal.files import COLUMNS, NOTHING, JournalFiles
from rankd_training.online.journal.forgotten import note_forgotten
from rankd_training.online.journal.order import in_order
from rankd_training.online.journal.purge import purge
from rankd_training.online.journal.source import with_roles

SETTLING = 0.5  # seconds in which workers hand over the records of their rankings
_PAGE_BYTES, _BATCH_BYTES = 1_000_000, 100_000_000


async def drain(
    store: FeatureStore, files: JournalFiles, counter_fields: Collection[str], user_namespaces: Collection[str] = ()
) -> None:
    """Copy the store's entries to the files. `user_namespaces` are those in which a user's id is a FeatureID."""
    counters, state, now = OnlineCounters(store), files.state, store.clock()
    await asyncio.sleep(SETTLING)
    await rewind(store, files, now)
    state.counted = await counters.count_by(counter_fields)
    await counters.catch_up()
    await store.deletions.upgrade()
    is_new = state.cursor is None
    await _copy_entries(store, files)
    if state.stale:
        await _copy_contents(store, counters, files, files.first_event(0, now) if is_new else None)
    state.complete = max(state.complete, now)
    files.commit()
    note_forgotten(files, user_namespaces)
    purge(files)


async def trim(store: FeatureStore, files: JournalFiles) -> None:
    """Remove from the store what has been drained and counted. The files must be where they last."""
    counted, drained = (await OnlineCounters(store).state()).cursor, files.state.cursor
    assert drained is not None
    limits = counted.offsets if counted and counted.epoch == drained.epoch else {}
    await store.backend.trim(drained.epoch, {s: min(k, limits.get(s, k)) for s, k in drained.offsets.items()})


async def _copy_entries(store: FeatureStore, files: JournalFiles) -> None:
    """All that the store holds now. A stream that has dropped its oldest entries takes nothing from the others."""
    state, lines, emptied = files.state, bytearray(), False
    types, cursor = (await OnlineCounters(store).state()).types, await _after_setback(store, state.cursor)
    drained_before = 0 if cursor == state.cursor else state.complete
    if drained_before:
        state.stale, state.gaps = True, state.gaps + 1

    def drained() -> pl.DataFrame:
        return with_roles(_frame(lines, files, store.clock(), drained_before), types)

    goal: Cursor | None = None
    while True:
        page = await store.read(STREAMS, cursor, _PAGE_BYTES)
        if page.emptied and goal:  # just now: what was read before belongs to the old contents
            _add(files, drained(), cursor)
            lines, goal = bytearray(), None
        goal, emptied, cursor = goal or page.end, emptied or page.emptied, page.next
        state.gaps += bool(page.gaps)
        state.stale |= bool(page.gaps - {RANKINGS})  # rankings change nothing in the store
        lines += page.lines
        done = all(page.next.offsets[stream] >= goal.offsets[stream] for stream in STREAMS)
        if done or len(lines) > _BATCH_BYTES:
            state.complete += emptied  # the new contents must not share a moment with the old ones
            frame = drained()
            if emptied:
                state.resets.append(frame.select(pl.min("at")).item() or max(state.complete, store.clock()))
            _add(files, frame, cursor)
            lines, emptied = bytearray(), False
        if done:
            return


async def _after_setback(store: FeatureStore, cursor: Cursor | None) -> Cursor | None:
    """A stream that a backup or a failover has set back lacks the cursor's place, so it is read from its start."""
    if cursor is None:
        return None
    epoch, chunks = await store.backend.chunks(cursor.offsets, 1)
    set_back = [stream for stream, offset in cursor.offsets.items() if chunks[stream].start < offset]
    return Cursor(epoch, cursor.offsets | dict.fromkeys(set_back, 0)) if epoch == cursor.epoch else cursor


async def _copy_contents(
    store: FeatureStore, counters: OnlineCounters, files: JournalFiles, backlog_from: int | None
) -> None:
    """After a gap the files no longer add up to what the store holds, so they go on from a copy of that.

    Files that began in the gap know nothing of the users and items in their backlog. They get those as of its start
    too, with the history entries from before it, but no counters, which hold the backlog's own clicks.
    """
    now, lines = max(store.clock(), files.state.complete, files.last_arrival() + 1), bytearray()

    def stage() -> None:
        frame = _frame(lines, files, now).with_columns(at=pl.lit(now, pl.Int64))
        _stage(files, frame)
        if backlog_from:
            known = pl.col("kind").is_in(["user", "item"]) | (pl.col("timestamp") < backlog_from)
            files.add(
                frame.filter(known, pl.col("data").is_not_null()).with_columns(at=pl.lit(backlog_from - 1, pl.Int64))
            )
        lines.clear()

    for source in (counters.contents(), store.contents()):
        async for part in source:
            lines += encode_lines(part)
            if len(lines) > _BATCH_BYTES:
                stage()
    stage()
    files.state.resets.append(now)
    files.state.stale, files.state.complete = False, now
    files.commit()


def _frame(lines: bytearray, files: JournalFiles, now: int, since: int = 0) -> pl.DataFrame:
    if not lines:
        return NOTHING
    counts = pl.col("kind") == "counts"
    frame = pl.read_ndjson(bytes(lines), schema=COLUMNS).filter(pl.col("at") >= since)
    return in_order(frame, now).with_columns(
        at=arrivals(now, files.state.complete),
        state=pl.when(counts).then("data").str.json_decode(COLUMNS["state"]),
        data=pl.when(~counts).then("data"),
    )


def _stage(files: JournalFiles, frame: pl.DataFrame) -> None:
    files.add(frame)
    files.state.deleted.update(frame.filter(pl.col("data").is_null(), kind="user").select("user", "at").iter_rows())


def _add(files: JournalFiles, frame: pl.DataFrame, cursor: Cursor | None) -> None:
    _stage(files, frame)
    files.state.cursor = cursor
    files.commit()
