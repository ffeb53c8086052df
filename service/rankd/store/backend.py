"""What Redis and SQLite each supply: a few reads, and a few atomic steps. The rules of writing live in `Store`."""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rankd.errors import RankdError
from rankd.features.schema import MAX_HISTORY
from rankd.store.history import HistoryEntry

FORMAT = 1

# Besides records: a user's anonymous ids, the events of a request that are stored, counters, what `load` added to
# each, and settings.
Space = Literal["user", "item", "alias", "seen", "count", "loaded", "state"]


class CompareAndSwap(NamedTuple):
    """Replace a value if it is still `old`, and only then do the rest. An absent, expired or empty value is None."""

    key: str
    stream: str  # that of its user, or ITEMS
    old: bytes | None
    new: bytes
    lines: bytes = b""  # for the stream
    life: int = 0  # milliseconds, or 0 for ever
    user: str = ""  # whose history the next two change
    clicks: Sequence[HistoryEntry] = ()
    forget: bool = False


class StreamChunk(NamedTuple):
    start: int
    lines: bytes
    end: int  # of the whole stream


class BackendHealth(NamedTuple):
    refusal: str | None = None  # why writes are refused now, though reads work
    memory_fill: float | None = (
        None  # used_memory over maxmemory on the fullest Redis node, if it has a limit and tells
    )


def check_format(found: int | bytes) -> None:
    if int(found) != FORMAT:
        raise RankdError(f"The store has format {int(found)} and this rankd reads format {FORMAT}; upgrade rankd.")


def worth_keeping(clicks: Sequence[HistoryEntry]) -> Sequence[HistoryEntry]:
    """Leave out the clicks that are too old to stay in their history, so that one event cannot keep a store busy."""
    most = 2 * MAX_HISTORY  # up to MAX_HISTORY of them may be in the history already, with an earlier time
    if len(clicks) <= most:
        return clicks
    histories: dict[tuple[str, str], dict[str, HistoryEntry]] = defaultdict(dict)
    for click in clicks:
        histories[click.user, click.type].setdefault(click.entry, click)
    return [click for history in histories.values() for click in sorted(history.values())[-most:]]


async def together[T](steps: Sequence[Awaitable[T]]) -> list[T]:
    """Their results. Unlike with `asyncio.gather`, all have ended when it raises."""
    if len(steps) == 1:
        return [await steps[0]]
    results: list[Any] = await asyncio.gather(*steps, return_exceptions=True)
    for error in (result for result in results if isinstance(result, BaseException)):
        raise error
    return results


class Backend(ABC):
    """Any method raises StoreUnavailable if it gets no answer. Each history keeps MAX_HISTORY entries."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def health(self) -> BackendHealth:
        """Ask the store whether it accepts writes. This changes no data, and is cheap enough to call every second."""

    @abstractmethod
    async def read(self, space: Space, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        """A `quick` read is for a ranking, and gives up soon, as `read_user` does."""

    @abstractmethod
    async def read_user(
        self, key: str, types: Sequence[str], length: int, timed: bool
    ) -> tuple[bytes | None, list[list[bytes]], list[int]]:
        """The record, the history of each type newest first, and if `timed` the first one's times."""

    @abstractmethod
    async def clicks(self, user: str) -> list[HistoryEntry]:
        """Of every type."""

    @abstractmethod
    def keys(self, space: Space | Literal["click"]) -> AsyncIterator[list[str]]:
        """Every key, some at a time."""

    @abstractmethod
    async def swap(self, space: Space, swaps: Sequence[CompareAndSwap], feed: bytes = b"") -> dict[str, bytes | None]:
        """With the feed's lines, unless none is done. Returns the present value of each key that lacked its old one.

        The keys must be distinct. A full Redis still accepts swaps of the state, and those that only remove data.
        """

    @abstractmethod
    async def add_clicks(self, clicks: Sequence[HistoryEntry], lines: Sequence[bytes]) -> int:
        """Add and count the entries that are not there yet, each with its line in its user's stream."""

    @abstractmethod
    async def remove_clicks(self, clicks: Sequence[HistoryEntry]) -> None:
        """Remove these entries from their histories, whatever their times. Nothing is journalled."""

    @abstractmethod
    async def commit_counts(self, cursor: CompareAndSwap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        """If the swap of the state succeeds, set the counters and append to the feed, all in one step."""

    @abstractmethod
    async def append(self, stream: str, lines: bytes) -> None: ...

    @abstractmethod
    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, StreamChunk]]:
        """The epoch, and about `size` bytes of each stream from its offset, or from what is kept after it."""

    @abstractmethod
    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        """Remove the lines before these places."""
