"""Events as steps for a backend, such that sending twice counts once.

An event is known by its id. Otherwise each of its items is known by type, user, request, timestamp and value; but a
request shows an item only once, whatever the timestamp. The deduplication keys of one request, or of one user's
moment, are kept as hashes in one value.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from rankd.clock import DAY
from rankd.features.schema import MAX_HISTORY
from rankd.store.backend import CompareAndSwap
from rankd.store.event_types import IMPRESSION, EventTypes
from rankd.store.history import NOT_KEPT, HistoryEntry, click
from rankd.store.journal import JournalEntry, encode_lines, stream_of
from rankd.store.repeats import FrequencyCap

RETRIES_KNOWN_FOR = DAY
_MOST_MARKS = 20_000  # of one scope; the oldest go first


class ValidEvent(NamedTuple):
    entry: JournalEntry
    id: str | None = None
    refused_timestamp: int | None = None  # it was too far ahead to use, and still tells the event from others


class EventRules(NamedTuple):
    """What decides an event's effects, besides the event itself."""

    types: EventTypes
    cap: FrequencyCap | None
    has_history: Callable[[str, str], bool]  # for a user and a role


_MARKS_ONLY = EventRules(EventTypes(), None, lambda user, role: False)


def scopes(events: Sequence[ValidEvent]) -> dict[str, list[ValidEvent]]:
    found: dict[str, list[ValidEvent]] = {}
    for event in events:
        entry = event.entry
        if event.id is not None:
            scope = f"e{event.id}"
        elif entry.request is not None:
            scope = f"r{entry.request}"
        elif entry.user is not None or entry.timestamp is not None:
            scope = f"t{entry.user}\0{entry.time}"
        else:  # nothing tells it from another visitor's
            scope = secrets.token_hex(8)
        # The user is part of the key, since it chooses the stream and so the node.
        key = xxh3_128_hexdigest(f"{entry.type}\0{entry.user or ''}\0{scope}".encode())
        found.setdefault(key, []).append(event)
    return found


def step(
    key: str, events: list[ValidEvent], old: bytes | None, rules: EventRules = _MARKS_ONLY
) -> tuple[CompareAndSwap, int]:
    """What stores the part of a scope's events that `old` does not hold, and how many events that is."""
    seen = dict.fromkeys(old[k : k + 8] for k in range(0, len(old), 8)) if old else {}
    entries, user = [], events[0].entry.user
    clicks: list[HistoryEntry] = []
    for entry, id, refused_timestamp in events:
        role = rules.types.role(entry.type, entry.value)
        detail = "" if role == IMPRESSION else f"\0{refused_timestamp or entry.timestamp}\0{entry.value}"
        if id is not None:
            if seen:
                continue
            seen[bytes(8)] = None
        elif (new := _unseen(entry, detail, seen)) is None:
            continue
        else:
            entry = new
        if rules.cap and (uncounted := rules.cap.uncounted(entry, role, hash((key, detail)))):
            entry = replace(entry, uncounted=uncounted)
        kept = role not in NOT_KEPT and entry.type not in NOT_KEPT
        if kept and user is not None and entry.items and rules.has_history(user, role):
            clicks += _history_entries(entry, user, id, role)
            entry = replace(entry, data=clicks[-1].entry[-16:])
        entries.append(entry)
    marks, lines = b"".join(seen)[-8 * _MOST_MARKS :], encode_lines(entries)
    return CompareAndSwap(key, stream_of(user or key), old, marks, lines, RETRIES_KNOWN_FOR, user or "", clicks), len(
        entries
    )


def _unseen(entry: JournalEntry, detail: str, seen: dict[bytes, None]) -> JournalEntry | None:
    """The entry with those of its items that are no retries. They are then marked as seen."""
    names = entry.items or [entry.data or ""]
    marks = [xxh3_64_digest((name + detail).encode()) for name in names]
    if seen:
        # A mark of the item alone, as stores of the first release hold, stands for every timestamp and value.
        new = [k for k, name in enumerate(names) if marks[k] not in seen and xxh3_64_digest(name.encode()) not in seen]
        if not new:
            return None
        if len(new) < len(marks):
            positions = entry.positions and [entry.positions[k] for k in new]
            entry = replace(entry, items=[entry.items[k] for k in new], positions=positions)
    seen.update(dict.fromkeys(marks))
    return entry


def _history_entries(entry: JournalEntry, user: str, id: str | None, role: str) -> list[HistoryEntry]:
    """A history orders the entries of one moment by item, so it would drop all but the last ones at once."""
    items = sorted(entry.items)[-MAX_HISTORY:] if len(entry.items) > MAX_HISTORY else entry.items
    return [click(user, item, entry.time, entry.request, id, role) for item in items]
