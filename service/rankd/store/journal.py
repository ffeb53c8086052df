"""The journal, which is the log of every event, ranking and write: its entries, and the streams that hold them.

A stream is a bounded, append-only sequence of JSON lines. An offset in it is the number of bytes that were ever written
before that point. Users are sharded over several streams. The change feed is a stream too, but no part of the journal.
"""

from typing import Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from rankd.clock import HOUR

SHARDS = 16
USER_STREAMS = tuple(map(str, range(SHARDS)))
ITEMS, RANKINGS, FEED = "items", "rankings", "feed"
STREAMS = (*USER_STREAMS, ITEMS, RANKINGS)
FEED_BYTES = 16_000_000
CLOCK_TOLERANCE = HOUR  # a time that is further ahead than this comes from a wrong clock


class JournalEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """One line of the journal. All kinds share these fields, and docs/journal.md says what each kind puts in them."""

    kind: Literal["ranking", "event", "user", "item", "history", "counts", "alias", "deletion"]
    at: int  # when rankd received it
    user: str | None = None
    request: str | None = None
    type: str | None = None
    items: list[str] = []
    timestamp: int | None = None  # when it happened, according to the sender
    data: str | None = None
    positions: list[int] | None = None
    value: float | None = None
    scores: bytes | None = None  # the scores of a ranking's items, as little-endian float32
    uncounted: list[str] | None = None  # an event's items that are over the frequency cap, which counters leave out
    event_id: str | None = None  # the sender's id of an event, by which a restored store recognises a retry

    @property
    def time(self) -> int:
        """The sender's timestamp, or else the time of arrival."""
        return self.at if self.timestamp is None else self.timestamp


class RankingLog(msgspec.Struct, omit_defaults=True):
    """The `data` of a ranking's entry: the model that answered, and the features that the request sent inline."""

    model: str | None
    version: str | None
    degraded: list[str] = []
    user: dict[str, object] = {}
    history: list[str] | None = None  # newest first
    candidates: dict[str, dict[str, object]] = {}
    named: bool = False  # the request asked for this model by name, so it is no part of a split
    context: dict[str, object] | None = None  # None in older entries, whose `user` holds the context too


class Cursor(NamedTuple):
    """An offset in each of some streams. The epoch changes when the store has been emptied."""

    epoch: str
    offsets: dict[str, int]


class JournalPage(NamedTuple):
    """The result of one read of some streams."""

    next: Cursor  # where the next read starts
    end: Cursor  # where the streams ended at the time of this read
    lines: bytes
    emptied: bool  # the store was emptied after the cursor was made, so this page starts from the beginning
    gaps: set[str]  # the streams whose lines after the cursor were pushed out by newer ones


def stream_of(user: str) -> str:
    """Return the stream of a user's shard."""
    return USER_STREAMS[xxh3_64_intdigest(user.encode()) % SHARDS]


def stream_bytes(stream: str, megabytes: float) -> int:
    """Return a stream's limit. Rankings and items get a quarter of the journal each, and users share the rest."""
    if stream == FEED:
        return FEED_BYTES
    return int(megabytes * 1e6 / (4 if stream in (ITEMS, RANKINGS) else 2 * SHARDS))


def encode_line(entry: JournalEntry) -> bytes:
    return msgspec.json.encode(entry) + b"\n"


encode_lines = msgspec.json.Encoder().encode_lines
decode_lines = msgspec.json.Decoder(JournalEntry).decode_lines
