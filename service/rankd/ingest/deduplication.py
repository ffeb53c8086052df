"""Deduplication, which makes writing events idempotent: an event that is sent twice counts once.

An event with an `event_id` is identified by it. Otherwise each of its items is identified by the event's type, user,
request, timestamp and value. An impression is identified without the last two, since a request shows an item only once.

Events are grouped into scopes: one for each event id, each request, or else each user and time. The store holds one
value for each scope, with an 8-byte deduplication key for everything that the scope has seen. One compare-and-swap adds
the keys, the journal lines and the history entries, so an event is stored whole or not at all.
"""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from rankd.clock import DAY
from rankd.features.schema import IMPRESSION
from rankd.ingest.frequency_cap import FrequencyCap
from rankd.ingest.messages import ValidEvent
from rankd.store.backend import CompareAndSwap
from rankd.store.event_types import EventTypes, read_announcement
from rankd.store.feature_store import FeatureStore
from rankd.store.history import HistoryEntry, history_entry, history_limit
from rankd.store.journal import JournalEntry, encode_lines, stream_of

DEDUPLICATION_TTL = DAY
_KEY_BYTES = 8
_MAX_KEYS_PER_SCOPE = 20_000  # the oldest are dropped first
_EVENT_ID_SEEN = bytes(_KEY_BYTES)  # the only key that the scope of an event id needs


class EventRules(NamedTuple):
    """What decides a new event's effects, besides the event itself."""

    types: EventTypes
    frequency_cap: FrequencyCap | None
    has_history: Callable[[str, str], bool]  # takes a user and a role, and says whether such events join a history


async def write_new_events(store: FeatureStore, events: Sequence[ValidEvent], rules: EventRules) -> int:
    """Journal the events that are not duplicates, add them to their users' histories, and return their number."""
    scopes = _group_by_scope(events)
    return await store.update("seen", {key: partial(_scope_swap, key, part, rules) for key, part in scopes.items()})


async def remember_events(store: FeatureStore, events: Sequence[ValidEvent]) -> None:
    """Store only the events' deduplication keys, so that a restored store recognises retries of them."""
    no_effects = EventRules((await read_announcement(store)).types, None, lambda user, role: False)

    def keys_only(key: str, part: list[ValidEvent], old: bytes | None) -> tuple[CompareAndSwap, int]:
        swap, count = _scope_swap(key, part, no_effects, old)
        return swap._replace(lines=b""), count

    await store.update("seen", {key: partial(keys_only, key, part) for key, part in _group_by_scope(events).items()})


def _group_by_scope(events: Sequence[ValidEvent]) -> dict[str, list[ValidEvent]]:
    """Group the events by the store's key for their scope."""
    scopes: dict[str, list[ValidEvent]] = {}
    for event in events:
        entry = event.entry
        if event.id is not None:
            scope = f"e{event.id}"
        elif entry.request is not None:
            scope = f"r{entry.request}"
        elif entry.user is not None or entry.timestamp is not None:
            scope = f"t{entry.user}\0{entry.time}"
        else:  # nothing tells this event from another visitor's, so it is never a duplicate
            scope = secrets.token_hex(8)
        # The user is part of the key because the user chooses the stream, and with it the Redis node.
        key = xxh3_128_hexdigest(f"{entry.type}\0{entry.user or ''}\0{scope}".encode())
        scopes.setdefault(key, []).append(event)
    return scopes


def _scope_swap(key: str, events: list[ValidEvent], rules: EventRules, old: bytes | None) -> tuple[CompareAndSwap, int]:
    """Return the swap that stores a scope's new events, and their number. `old` is the scope's stored value."""
    seen = dict.fromkeys(old[k : k + _KEY_BYTES] for k in range(0, len(old), _KEY_BYTES)) if old else {}
    user = events[0].entry.user
    entries: list[JournalEntry] = []
    history: list[HistoryEntry] = []
    for entry, event_id, refused_timestamp in events:
        role = rules.types.role(entry.type, entry.value)
        detail = "" if role == IMPRESSION else f"\0{refused_timestamp or entry.timestamp}\0{entry.value}"
        if event_id is not None:
            if seen:
                continue
            seen[_EVENT_ID_SEEN] = None
            entry = replace(entry, event_id=event_id)
        else:
            unseen = _drop_seen_items(entry, detail, seen)
            if unseen is None:
                continue
            entry = unseen
        if rules.frequency_cap and (uncounted := rules.frequency_cap.uncounted(entry, role, hash((key, detail)))):
            entry = replace(entry, uncounted=uncounted)
        joins_history = role == IMPRESSION or entry.type != IMPRESSION  # a displaced `impression` would crowd the store
        if joins_history and user is not None and entry.items and rules.has_history(user, role):
            history += _history_entries(entry, user, event_id, role)
            entry = replace(entry, data=history[-1].entry[-16:])  # the identity that its history entries share
        entries.append(entry)
    new = b"".join(seen)[-_KEY_BYTES * _MAX_KEYS_PER_SCOPE :]
    lines = encode_lines(entries)
    swap = CompareAndSwap(key, stream_of(user or key), old, new, lines, DEDUPLICATION_TTL, user or "", history)
    return swap, len(entries)


def _drop_seen_items(entry: JournalEntry, detail: str, seen: dict[bytes, None]) -> JournalEntry | None:
    """Return the entry with only its new items, or None if it has none. Their keys are added to `seen`."""
    names = entry.items or [entry.data or ""]  # an `identify` event has an anonymous id in place of items
    keys = [xxh3_64_digest((name + detail).encode()) for name in names]
    if seen:
        # The first release hashed the item alone. Such a key stands for every timestamp and value.
        new = [k for k, name in enumerate(names) if keys[k] not in seen and xxh3_64_digest(name.encode()) not in seen]
        if not new:
            return None
        if len(new) < len(keys):
            positions = entry.positions and [entry.positions[k] for k in new]
            entry = replace(entry, items=[entry.items[k] for k in new], positions=positions)
    seen.update(dict.fromkeys(keys))
    return entry


def _history_entries(entry: JournalEntry, user: str, event_id: str | None, role: str) -> list[HistoryEntry]:
    # A history orders the entries of one moment by item, so it would drop all but the last ones at once.
    limit = history_limit(role)
    items = sorted(entry.items)[-limit:] if len(entry.items) > limit else entry.items
    return [history_entry(user, item, entry.time, entry.request, event_id, role) for item in items]
