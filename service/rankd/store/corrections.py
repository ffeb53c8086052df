"""Going over the events that the store still holds, when their types get a new meaning or their clock proves wrong."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial

from rankd.clock import HOUR
from rankd.store.backend import Swap
from rankd.store.contract import Store
from rankd.store.event_types import EventTypes
from rankd.store.history import ITEM_END, NOT_KEPT, Click
from rankd.store.journal import USER_STREAMS, Cursor, Entry, decode_lines, stream_of

CLOCK_TOLERANCE = HOUR  # a time that is further ahead comes from a wrong clock
_PAGE_BYTES = 100_000


async def held_events(
    store: Store, start: Cursor | None = None, end: Cursor | None = None
) -> AsyncIterator[list[Entry]]:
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


async def move_histories(store: Store, before: EventTypes, after: EventTypes) -> None:
    """Put each held event in the history of its new role. Doing it twice does no harm."""
    async for events in held_events(store):
        moves: dict[str, dict[tuple[str, str], str]] = {}
        for entry in events:
            old, new = before.role(entry.type, entry.value), after.role(entry.type, entry.value)
            if old != new and entry.user and entry.data:
                own = moves.setdefault(entry.user, {})
                own |= {(old, f"{item}{ITEM_END}{entry.data}"): new for item in entry.items}
        for user, own in moves.items():
            await _rewrite_histories(store, user, partial(_moved, own))


def _moved(moves: Mapping[tuple[str, str], str], click: Click) -> Click:
    return click._replace(type=moves.get((click.type, click.entry), click.type))


async def redate_histories(store: Store, start: Cursor | None, now: int) -> set[str]:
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
        await _rewrite_histories(store, user, partial(_redated, now + CLOCK_TOLERANCE, date - 1))
    return items


def _redated(limit: int, date: int, click: Click) -> Click:
    return click._replace(timestamp=date) if click.timestamp > limit else click


async def _rewrite_histories(store: Store, user: str, change: Callable[[Click], Click]) -> None:
    """One step of the backend forgets the histories and writes them anew, so a kill cannot lose them.

    Nothing is journalled: the journal's files get the same corrections when they are written.
    """
    old = await store.backend.clicks(user)
    if (new := [click for click in map(change, old) if click.type not in NOT_KEPT]) != old:
        forget, write = (Swap(secrets.token_hex(16), stream_of(user), None, b"-", life=1, user=user) for _ in range(2))
        await store.backend.swap("seen", [forget._replace(forget=True), write._replace(clicks=new)])
        deleted = (await store.deleted_users([user])).get(user)
        if deleted is not None and any(click.timestamp <= deleted for click in new):  # while they were being rewritten
            await store.backend.swap("seen", [forget._replace(key=secrets.token_hex(16), forget=True)])
    await asyncio.sleep(0)
