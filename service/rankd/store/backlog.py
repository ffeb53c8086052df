"""What waits in the store's journal for a trainer."""

import re

from rankd.store.feature_store import FeatureStore
from rankd.store.journal import STREAMS, USER_STREAMS, Cursor, stream_bytes

_EVENT = re.compile(rb'^\{"kind":"event","at":(\d+)', re.MULTILINE)
_PAGE_BYTES = 500_000


async def first_event_time(store: FeatureStore, cursor: Cursor | None) -> int | None:
    """When the oldest event after the cursor arrived. With a long backlog it may be off by a page of other entries."""
    while (page := await store.read(USER_STREAMS, cursor, _PAGE_BYTES)).lines:
        if times := _EVENT.findall(page.lines):
            return min(map(int, times))
        cursor = page.next
    return None


async def journal_fill(store: FeatureStore, journal_mb: float) -> float:
    """The share of its limit that the fullest stream holds."""
    _, chunks = await store.backend.chunks(dict.fromkeys(STREAMS, 0), 1)
    return max((chunk.end - chunk.start) / stream_bytes(stream, journal_mb) for stream, chunk in chunks.items())
