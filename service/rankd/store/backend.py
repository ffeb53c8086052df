"""The interface that Redis and SQLite each implement: a few reads, and a few atomic writes.

A backend stores bytes and knows no rules. `FeatureStore` decides what is written.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rankd.errors import RankdError
from rankd.features.schema import MAX_HISTORY
from rankd.store.history import HistoryEntry

FORMAT = 1

KeySpace = Literal[
    "user",  # users' records and deletion marks
    "item",  # items' records and deletion marks
    "alias",  # each user's anonymous ids
    "seen",  # the deduplication keys of recent events
    "count",  # counters
    "loaded",  # the ledger of what loads and restores have added to each counter
    "state",  # single values, such as the trainer's lease and the counters' place in the journal
]


class CompareAndSwap(NamedTuple):
    """One atomic write: if the key still holds `old`, set it to `new` and apply the other fields too.

    An absent, expired or empty value compares equal to None.
    """

    key: str
    stream: str  # the journal stream of the key's user, or ITEMS
    old: bytes | None
    new: bytes
    lines: bytes = b""  # journal lines to append to `stream`
    ttl_ms: int = 0  # 0 for a value that never expires
    user: str = ""  # the user whose histories the next two fields change
    history_entries: Sequence[HistoryEntry] = ()  # to add, of any event type
    forget: bool = False  # whether to delete all of the user's histories


class StoredUser(NamedTuple):
    """What a ranking reads of one user. Each history lists its newest entry first."""

    record: bytes | None
    histories: list[list[bytes]]
    times: list[list[int]]


class StreamChunk(NamedTuple):
    """Some whole lines of one stream."""

    start: int  # the offset of the first line
    lines: bytes
    end: int  # the offset at which the whole stream ends


class BackendHealth(NamedTuple):
    """Whether a store that answers reads can also take writes."""

    refusal: str | None = None  # why writes are refused now
    # used_memory over maxmemory on the fullest Redis node, if it has a limit and reports it
    memory_fill: float | None = None


def check_format(found: int | bytes) -> None:
    """Refuse a store whose format this release cannot read."""
    if int(found) != FORMAT:
        raise RankdError(f"The store has format {int(found)} and this rankd reads format {FORMAT}; upgrade rankd.")


def drop_overflow(entries: Sequence[HistoryEntry]) -> Sequence[HistoryEntry]:
    """Drop the entries that are too old to stay in their history, so that one event cannot keep a store busy."""
    limit = 2 * MAX_HISTORY  # up to MAX_HISTORY of them may be in the history already, with an earlier time
    if len(entries) <= limit:
        return entries
    histories: dict[tuple[str, str], dict[str, HistoryEntry]] = defaultdict(dict)
    for entry in entries:
        histories[entry.user, entry.type].setdefault(entry.entry, entry)
    return [entry for history in histories.values() for entry in sorted(history.values())[-limit:]]


async def gather_all[T](awaitables: Sequence[Awaitable[T]]) -> list[T]:
    """Await all concurrently and return their results. Unlike `asyncio.gather`, it raises only once all have ended."""
    if len(awaitables) == 1:
        return [await awaitables[0]]
    results: list[Any] = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


class Backend(ABC):
    """Storage for values by key, users' histories, and append-only streams.

    Every method raises `StoreUnavailable` if the store does not answer. Each history keeps as many of its newest
    entries as `history_limit` says.
    """

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def health(self) -> BackendHealth:
        """Ask the store whether it accepts writes. This changes no data, and is cheap enough to call every second."""

    @abstractmethod
    async def read(self, space: KeySpace, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        """Return each key's value, or None. A `quick` read serves a rank request, and has a short timeout."""

    @abstractmethod
    async def read_user(self, key: str, lengths: Mapping[str, int], timed: bool) -> StoredUser:
        """Return a user's record, and for each event type in `lengths`, that many of its history's newest entries.

        No length may be 0. The entries' timestamps may be left out unless `timed`. This is a `quick` read.
        """

    @abstractmethod
    async def read_history(self, user: str) -> list[HistoryEntry]:
        """Return all of a user's history entries, of every event type, in no particular order."""

    @abstractmethod
    def keys(self, space: KeySpace | Literal["click"]) -> AsyncIterator[list[str]]:
        """Yield every key of a key space, in pages that may be empty. "click" yields the users who have a history."""

    @abstractmethod
    async def swap(
        self, space: KeySpace, swaps: Sequence[CompareAndSwap], feed: bytes = b""
    ) -> dict[str, bytes | None]:
        """Apply each swap atomically, and return the present value of each key whose comparison failed.

        The keys must be distinct. `feed` is appended to the change feed, unless every swap fails. A full Redis still
        accepts swaps in the "state" space, and those that only remove data.
        """

    @abstractmethod
    async def add_history_entries(self, entries: Sequence[HistoryEntry], lines: Sequence[bytes], /) -> int:
        """Add the entries that are new to their histories, journal the line of each, and return their number."""

    @abstractmethod
    async def remove_history_entries(self, entries: Sequence[HistoryEntry], /) -> None:
        """Remove these entries from their histories, whatever their timestamps. Nothing is journalled."""

    @abstractmethod
    async def commit_counts(self, cursor: CompareAndSwap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        """Swap the counting state, set the counters and append to the change feed, all in one atomic write.

        If the swap's comparison fails, nothing is written and the result is False.
        """

    @abstractmethod
    async def append(self, stream: str, lines: bytes) -> None:
        """Append lines to a stream. A full stream drops its oldest lines."""

    @abstractmethod
    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, StreamChunk]]:
        """Return the store's epoch, and about `size` bytes of each stream from its offset.

        If the lines at an offset are gone, the chunk starts at the oldest line that is left.
        """

    @abstractmethod
    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        """Remove each stream's lines before its offset, unless the store has another epoch by now."""
