"""The backlog: the journal entries that are still in the store, because no trainer has drained them yet."""

import asyncio
import re
from collections.abc import AsyncIterator

from rankd.store.feature_store import FeatureStore
from rankd.store.journal import STREAMS, USER_STREAMS, Cursor, JournalEntry, decode_lines, stream_bytes

_EVENT_ARRIVAL = re.compile(rb'^\{"kind":"event","at":(\d+)', re.MULTILINE)
_SEARCH_PAGE_BYTES = 500_000
_DECODED_PAGE_BYTES = 50_000  # decoding a page holds up the worker's requests


async def backlog_events(
    store: FeatureStore, start: Cursor | None = None, end: Cursor | None = None
) -> AsyncIterator[list[JournalEntry]]:
    """Yield the events between two cursors in pages, stream by stream. By default, yield all that the store has now."""
    present = (await store.read(USER_STREAMS, None, 0)).end
    if end and end.epoch != present.epoch:
        return
    for stream in USER_STREAMS:
        offset = start.offsets.get(stream, 0) if start and start.epoch == present.epoch else 0
        stop = (end or present).offsets[stream]
        while offset < stop:
            page = await store.read([stream], Cursor(present.epoch, {stream: offset}), _DECODED_PAGE_BYTES)
            if page.emptied or not page.lines:
                break
            offset = page.next.offsets[stream]
            overshoot = max(0, offset - stop)
            lines = page.lines[: max(0, len(page.lines) - overshoot)]
            yield [entry for entry in decode_lines(lines) if entry.kind == "event"]
            await asyncio.sleep(0)


async def first_event_time(store: FeatureStore, cursor: Cursor | None) -> int | None:
    """Return when the oldest event after the cursor arrived, or None if there is no event.

    It stops at the first page that has an event, so with a long backlog it may miss an older one in another stream.
    """
    while (page := await store.read(USER_STREAMS, cursor, _SEARCH_PAGE_BYTES)).lines:
        if times := _EVENT_ARRIVAL.findall(page.lines):
            return min(map(int, times))
        cursor = page.next
    return None


async def journal_fill(store: FeatureStore, journal_mb: float) -> float:
    """Return how full the fullest stream is, as a share of its limit."""
    _, chunks = await store.backend.chunks(dict.fromkeys(STREAMS, 0), 1)
    return max((chunk.end - chunk.start) / stream_bytes(stream, journal_mb) for stream, chunk in chunks.items())
