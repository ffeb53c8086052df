"""Moving the journal from the store to its files. The store gives up only what is on disk and has been counted."""

import asyncio
from collections.abc import Callable, Collection

import polars as pl

from rankd.clock import HOUR
from rankd.store.contract import Store
from rankd.store.counting import Counters
from rankd.store.journal import RANKINGS, STREAMS, Cursor, encode_lines, stream_bytes
from rankd_training.journal.files import COLUMNS, NOTHING, JournalFiles
from rankd_training.journal.purge import purge

SETTLING = 0.5  # seconds in which workers hand over the records of their rankings
_PAGE_BYTES, _BATCH_BYTES = 1_000_000, 100_000_000


async def is_filling(store: Store, files: JournalFiles, journal_mb: float) -> bool:
    """Whether a stream holds a quarter of what it can."""
    cursor, end = files.state.cursor, (await store.read(STREAMS, None, 0)).end
    drained = cursor.offsets if cursor and cursor.epoch == end.epoch else {}
    return any(4 * (end.offsets[s] - drained.get(s, 0)) > stream_bytes(s, journal_mb) for s in STREAMS)


async def drain(
    store: Store, files: JournalFiles, counter_fields: Collection[str], secure: Callable[[], None] = lambda: None
) -> None:
    """`secure` copies the files to where they last, if that is not their folder."""
    counters, state, now = Counters(store), files.state, store.clock()
    await asyncio.sleep(SETTLING)
    if state.complete > now + HOUR:  # the clock was wrong then, and must not date all that comes now
        state.complete = now - HOUR
    state.counted = await counters.count_by(counter_fields)
    await counters.catch_up()
    if not await _copy_entries(store, files):
        await _copy_contents(store, counters, files)
    state.complete = max(state.complete, now)
    files.commit()
    purge(files)
    secure()
    counted, drained = (await counters.state()).cursor, state.cursor
    assert drained is not None
    limits = counted.offsets if counted and counted.epoch == drained.epoch else {}
    await store.backend.trim(drained.epoch, {s: min(k, limits.get(s, k)) for s, k in drained.offsets.items()})


async def _copy_entries(store: Store, files: JournalFiles) -> bool:
    """Up to the present end, and then true; or up to a gap."""
    state, lines, emptied = files.state, bytearray(), False
    cursor = state.cursor
    goal: Cursor | None = None
    while True:
        page = await store.read(STREAMS, cursor, _PAGE_BYTES)
        if page.emptied and goal:  # just now: what was read before belongs to the old contents
            _add(files, _frame(lines, files, store.clock()), cursor)
            lines, goal = bytearray(), None
        goal, emptied = goal or page.end, emptied or page.emptied
        state.gaps += bool(page.gaps)
        if not (gap := bool(page.gaps - {RANKINGS})):  # without their rankings, impressions are still rows
            cursor = page.next
            lines += page.lines
        done = gap or all(page.next.offsets[stream] >= goal.offsets[stream] for stream in STREAMS)
        if done or len(lines) > _BATCH_BYTES:
            frame = _frame(lines, files, store.clock())
            if emptied:
                state.resets.append(frame.select(pl.min("at")).item() or max(state.complete, store.clock()))
            _add(files, frame, cursor)
            lines, emptied = bytearray(), False
        if done:
            return not gap


async def _copy_contents(store: Store, counters: Counters, files: JournalFiles) -> None:
    """Nothing tells what the requests of the backlog saw. Skip them, and go on from what the store holds now."""
    now, lines = max(store.clock(), files.state.complete), bytearray()
    end = (await store.read(STREAMS, None, 0)).end
    for source in (counters.contents(), store.contents()):
        async for part in source:
            lines += encode_lines(part)
            if len(lines) > _BATCH_BYTES:
                _stage(files, _frame(lines, files, now).with_columns(at=pl.lit(now, pl.Int64)))
                lines = bytearray()
    files.state.resets.append(now)
    _add(files, _frame(lines, files, now).with_columns(at=pl.lit(now, pl.Int64)), end)


def _frame(lines: bytearray, files: JournalFiles, now: int) -> pl.DataFrame:
    """An entry that comes after its time was closed counts as arriving just then, so that no period misses it."""
    if not lines:
        return NOTHING
    at, counts = pl.col("at").clip(upper_bound=now + HOUR), pl.col("kind") == "counts"
    return pl.read_ndjson(bytes(lines), schema=COLUMNS).with_columns(
        at=pl.when(kind="ranking").then(at).otherwise(at.clip(lower_bound=files.state.complete)),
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
