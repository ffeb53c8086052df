"""Events as steps for a backend, such that sending twice counts once.

An event is known by its id; else each of its items is known by type and request, or by type, user and time. The items
that are stored under one such scope are kept, hashed, in one value.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from rankd.clock import DAY
from rankd.store.backend import Swap
from rankd.store.history import NOT_KEPT, click
from rankd.store.journal import Entry, encode_lines, stream_of

RETRIES_KNOWN_FOR = DAY


class Event(NamedTuple):
    entry: Entry
    id: str | None = None


def scopes(events: Sequence[Event]) -> dict[str, list[Event]]:
    found: dict[str, list[Event]] = {}
    for event in events:
        entry = event.entry
        if event.id is not None:
            scope = f"e{event.id}"
        elif entry.request is not None:
            scope = f"r{entry.request}"
        elif entry.user is not None or entry.timestamp is not None:
            scope = f"t{entry.user}\0{entry.at if entry.timestamp is None else entry.timestamp}"
        else:  # nothing tells it from another visitor's
            scope = secrets.token_hex(8)
        # The user is part of the key, since it chooses the stream and so the node.
        key = xxh3_128_hexdigest(f"{entry.type}\0{entry.user or ''}\0{scope}".encode())
        found.setdefault(key, []).append(event)
    return found


def step(key: str, events: list[Event], old: bytes | None) -> tuple[Swap, int]:
    """What stores the part of a scope's events that `old` does not hold, and how many events that is."""
    seen = dict.fromkeys(old[k : k + 8] for k in range(0, len(old), 8)) if old else {}
    entries, clicks, user = [], [], events[0].entry.user
    for entry, id in events:
        if id is not None:
            if seen:
                continue
            seen[bytes(8)] = None
        else:
            marks = [xxh3_64_digest(item.encode()) for item in entry.items or [entry.data or ""]]
            if seen and not (new := [k for k, mark in enumerate(marks) if mark not in seen]):
                continue
            if seen and len(new) < len(marks):
                positions = entry.positions and [entry.positions[k] for k in new]
                entry = replace(entry, items=[entry.items[k] for k in new], positions=positions)
            seen.update(dict.fromkeys(marks))
        if entry.type and entry.type not in NOT_KEPT and user is not None and entry.items:
            at = entry.at if entry.timestamp is None else entry.timestamp
            clicks += [click(user, item, at, entry.request, id, entry.type) for item in entry.items]
            entry = replace(entry, data=clicks[-1].entry[-16:])
        entries.append(entry)
    lines = encode_lines(entries)
    swap = Swap(key, stream_of(user or key), old, b"".join(seen), lines, RETRIES_KNOWN_FOR, user or "", clicks)
    return swap, len(entries)
