"""Repairing users' histories from the backlog, when event types get new roles or a clock has been ahead."""

from collections import defaultdict
from secrets import token_hex

from rankd.store.backend import CompareAndSwap
from rankd.store.backlog import backlog_events
from rankd.store.event_types import EventTypes
from rankd.store.feature_store import FeatureStore
from rankd.store.history import ITEM_END, HistoryEntry
from rankd.store.journal import CLOCK_TOLERANCE, Cursor, JournalEntry, stream_of


async def move_histories(store: FeatureStore, before: EventTypes, after: EventTypes) -> None:
    """Move each event of the backlog to the history of its new role. It is idempotent, and safe to kill."""
    shrunk: set[str] = set()  # the roles whose histories have lost entries
    async for events in backlog_events(store):
        old: list[HistoryEntry] = []
        new: list[HistoryEntry] = []
        for event in events:
            old_role = before.role(event.type, event.value)
            new_role = after.role(event.type, event.value)
            if old_role != new_role:
                old += _history_entries(event, old_role)
                new += _history_entries(event, new_role)
        await _add_without_journalling(store, new)
        await store.backend.remove_history_entries(old)
        shrunk.update(entry.type for entry in old)
    if not shrunk:
        return
    # An entry's identity does not include the event's type or value, so another event of its request can still need it.
    async for events in backlog_events(store):
        needed: list[HistoryEntry] = []
        for event in events:
            if (role := after.role(event.type, event.value)) in shrunk:
                needed += _history_entries(event, role)
        await _add_without_journalling(store, needed)


async def redate_histories(store: FeatureStore, start: Cursor | None, now: int) -> set[str]:
    """Move history entries that are dated in the future to just before their user's next event, or else to now.

    Return the items of the backlog's future events, whose counters need the same repair.
    """
    items: set[str] = set()
    next_event_at: dict[str, int] = {}
    async for events in backlog_events(store, start):
        for event in events:
            if event.at > now + CLOCK_TOLERANCE:
                items.update(event.items)
                if event.user and event.data:
                    next_event_at.setdefault(event.user, now)
            elif event.user in next_event_at:
                next_event_at[event.user] = min(next_event_at[event.user], event.at)
    for user, at in next_event_at.items():
        ahead = [entry for entry in await store.backend.read_history(user) if entry.timestamp > now + CLOCK_TOLERANCE]
        await store.backend.remove_history_entries(ahead)
        await _add_without_journalling(store, [entry._replace(timestamp=at - 1) for entry in ahead])
    return items


def _history_entries(event: JournalEntry, role: str) -> list[HistoryEntry]:
    """Return the entries that a journalled event makes in a role. Its `data` is their identity."""
    if event.user is None or event.data is None:
        return []
    return [HistoryEntry(event.user, event.time, f"{item}{ITEM_END}{event.data}", role) for item in event.items]


async def _add_without_journalling(store: FeatureStore, entries: list[HistoryEntry]) -> None:
    """Add entries to histories only. The journal's files get the same repairs when they are written."""
    by_user: dict[str, list[HistoryEntry]] = defaultdict(list)
    for entry in await store.drop_deleted_entries(entries):
        by_user[entry.user].append(entry)
    # A swap can add history entries without a journal line, so each user's go with a throwaway key.
    swaps = [
        CompareAndSwap(token_hex(16), stream_of(user), None, b"-", ttl_ms=1, user=user, history_entries=history)
        for user, history in by_user.items()
    ]
    if swaps:
        await store.backend.swap("seen", swaps)
