"""Going over the events that the store still holds, when their types get a new meaning or their clock proves wrong."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from secrets import token_hex

from rankd.clock import HOUR
from rankd.store.backend import CompareAndSwap
from rankd.store.event_types import EventTypes
from rankd.store.feature_store import FeatureStore
from rankd.store.history import ITEM_END, NOT_KEPT, HistoryEntry
from rankd.store.journal import USER_STREAMS, Cursor, JournalEntry, decode_lines, stream_of

CLOCK_TOLERANCE = HOUR  # a time that is further ahead comes from a wrong clock
_PAGE_BYTES = 50_000


async def held_events(
    store: FeatureStore, start: Cursor | None = None, end: Cursor | None = None
) -> AsyncIterator[list[JournalEntry]]:
    """The events between two places in the store's journal, some at a time. By default, all that it holds now."""
    present = (await store.read(USER_STREAMS, None, 0)).end
    if end and end.epoch != present.epoch:
        return
    for stream in USER_STREAMS:
        place = start.offsets.get(stream, 0) if start and start.epoch == present.epoch else 0
        goal = (end or present).offsets[stream]
        while place < goal:
            page = await store.read([stream], Cursor(present.epoch, {stream: place}), _PAGE_BYTES)
            if page.emptied or not page.lines:
                break
            place = page.next.offsets[stream]
            lines = page.lines[: max(0, len(page.lines) - max(0, place - goal))]
            yield [entry for entry in decode_lines(lines) if entry.kind == "event"]
            await asyncio.sleep(0)


async def move_histories(store: FeatureStore, before: EventTypes, after: EventTypes) -> None:
    """Put each held event in the history of its new role. Doing it twice, or again after a kill, does no harm."""
    async for events in held_events(store):
        old: list[HistoryEntry] = []
        new: list[HistoryEntry] = []
        for entry in events:
            was, now = before.role(entry.type, entry.value), after.role(entry.type, entry.value)
            if was != now:
                old += _history_entries(entry, was)
                new += _history_entries(entry, now)
        await _add(store, new)
        await store.backend.remove_clicks(old)


async def redate_histories(store: FeatureStore, start: Cursor | None, now: int) -> set[str]:
    """Date the history entries from the future just before their user's next event. Returns their events' items."""
    items: set[str] = set()
    dates: dict[str, int] = {}
    async for events in held_events(store, start):
        for entry in events:
            if entry.at > now + CLOCK_TOLERANCE:
                items.update(entry.items)
                if entry.user and entry.data:
                    dates.setdefault(entry.user, now)
            elif entry.user in dates:
                dates[entry.user] = min(dates[entry.user], entry.at)
    for user, date in dates.items():
        ahead = [click for click in await store.backend.clicks(user) if click.timestamp > now + CLOCK_TOLERANCE]
        await store.backend.remove_clicks(ahead)
        await _add(store, [click._replace(timestamp=date - 1) for click in ahead])
    return items


def _history_entries(entry: JournalEntry, role: str) -> list[HistoryEntry]:
    if entry.user is None or entry.data is None or role in NOT_KEPT:
        return []
    return [HistoryEntry(entry.user, entry.time, f"{item}{ITEM_END}{entry.data}", role) for item in entry.items]


async def _add(store: FeatureStore, clicks: list[HistoryEntry]) -> None:
    """Nothing is journalled, since the journal's files get the same corrections when they are written."""
    deleted, by_user = await store.deleted_users(list({click.user for click in clicks})), defaultdict(list)
    for click in clicks:
        if click.user not in deleted or click.timestamp > deleted[click.user]:
            by_user[click.user].append(click)
    swaps = [
        CompareAndSwap(token_hex(16), stream_of(user), None, b"-", b"", 1, user, own) for user, own in by_user.items()
    ]
    if swaps:
        await store.backend.swap("seen", swaps)
