"""The journal's entries, and the streams that hold them.

A stream is a bounded run of JSON lines. A place in it is the number of bytes ever written before that place.
"""

from typing import Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

SHARDS = 16
USER_STREAMS = tuple(map(str, range(SHARDS)))
ITEMS, RANKINGS, FEED = "items", "rankings", "feed"
STREAMS = (*USER_STREAMS, ITEMS, RANKINGS)
FEED_BYTES = 16_000_000


class JournalEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """docs/journal.md says what each kind holds."""

    kind: Literal["ranking", "event", "user", "item", "history", "counts", "alias", "deletion"]
    at: int  # when rankd received it
    user: str | None = None
    request: str | None = None
    type: str | None = None
    items: list[str] = []
    timestamp: int | None = None  # the sender's
    data: str | None = None
    positions: list[int] | None = None
    value: float | None = None
    scores: bytes | None = None  # of a ranking's items, as little-endian float32
    uncounted: list[str] | None = None  # an event's items that are over the frequency cap, which counters leave out

    @property
    def time(self) -> int:
        """When it happened, as far as is known."""
        return self.at if self.timestamp is None else self.timestamp


class RankingLog(msgspec.Struct, omit_defaults=True):
    """A ranking's `data`: who answered, and the values that held for that request only."""

    model: str | None
    version: str | None
    degraded: list[str] = []
    user: dict[str, object] = {}
    history: list[str] | None = None  # newest first
    candidates: dict[str, dict[str, object]] = {}
    named: bool = False  # the request asked for this model by name, so it is no part of a split
    context: dict[str, object] | None = None  # None in older entries, whose `user` holds the context too


class Cursor(NamedTuple):
    """A place in each of some streams. The epoch changes when the store has been emptied."""

    epoch: str
    offsets: dict[str, int]


class JournalPage(NamedTuple):
    next: Cursor
    end: Cursor
    lines: bytes
    emptied: bool  # since the cursor was made, so the page starts from the beginning
    gaps: set[str]  # the streams whose lines after the cursor were pushed out by newer ones


def stream_of(user: str) -> str:
    return USER_STREAMS[xxh3_64_intdigest(user.encode()) % SHARDS]


def stream_bytes(stream: str, megabytes: float) -> int:
    """Rankings and item changes get a quarter of the journal each, and the users' streams share the rest."""
    return FEED_BYTES if stream == FEED else int(megabytes * 1e6 / (4 if stream in (ITEMS, RANKINGS) else 2 * SHARDS))


def encode_line(entry: JournalEntry) -> bytes:
    return msgspec.json.encode(entry) + b"\n"


encode_lines = msgspec.json.Encoder().encode_lines
decode_lines = msgspec.json.Decoder(JournalEntry).decode_lines
