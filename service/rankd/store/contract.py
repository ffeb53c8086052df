"""What every store does. A backend supplies the abstract methods; the rules of writing live here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankd.clock import DAY
from rankd.errors import RankdError
from rankd.store.history import Click, items_of
from rankd.store.records import Kind, Record, Write, apply, decode, decode_keys, encode

FORMAT = 1
BATCH = 500  # records in one atomic step, and so item ids in one entry of the feed
FEED_ENTRIES = 4096
TOMBSTONE_LIFE = 30 * DAY  # how long a delete holds off writes that are older than it


class Cursor(NamedTuple):
    """A place in the feed of item changes. The epoch changes when the store has been emptied."""

    epoch: str
    sequence: int


class Feed(NamedTuple):
    end: Cursor
    entries: list[bytes]  # those after the reader's cursor that are still kept, each a JSON list of ids


class Swap(NamedTuple):
    key: str
    old: bytes | None
    new: bytes
    deleted: bool


def check_format(found: int | bytes) -> None:
    if int(found) != FORMAT:
        raise RankdError(f"The store has format {int(found)} and this rankd reads format {FORMAT}; upgrade rankd.")


def _features(raw: bytes | None) -> dict[str, Any]:
    return decode(raw).features if raw else {}


class Store(ABC):
    """Raw features of users and items, click histories, and a bounded feed of item changes.

    Any method raises StoreUnavailable if the backend does not answer.
    """

    async def user(self, key: str, history_length: int) -> tuple[dict[str, Any], list[str]]:
        """A profile and the last items clicked, newest first, in one round trip."""
        raw, entries = await self._read_user(key, history_length)
        return _features(raw), items_of(entries)

    async def items(self, keys: Sequence[str]) -> list[dict[str, Any]]:
        """Each item's features; none for an item that is not stored."""
        return [_features(raw) for raw in await self._read("item", keys)]

    async def record(self, kind: Kind, key: str) -> Record | None:
        (raw,) = await self._read(kind, [key])
        return record if raw and not (record := decode(raw)).deleted else None

    async def write(self, kind: Kind, writes: Sequence[Write]) -> int:
        """Store the writes that no later one has superseded, and count them."""
        applied = 0
        for start in range(0, len(writes), BATCH):
            pending: dict[str, list[Write]] = {}
            for write in writes[start : start + BATCH]:
                pending.setdefault(write.key, []).append(write)
            while pending:  # a record that another writer changed meanwhile is read again
                stored = await self._read(kind, list(pending))
                merged = {key: _merge(key, old, pending[key]) for key, old in zip(pending, stored, strict=True)}
                swaps = [swap for swap, _ in merged.values() if swap]
                lost = await self._swap(kind, swaps) if swaps else []
                applied += sum(count for _, count in merged.values()) - sum(merged[key][1] for key in lost)
                pending = {key: pending[key] for key in lost}
        return applied

    async def add_clicks(self, clicks: Sequence[Click]) -> int:
        """Add to histories, and count the clicks that are new. Clicks from before a user's delete stay deleted."""
        added = 0
        for start in range(0, len(clicks), BATCH):
            batch = clicks[start : start + BATCH]
            users = list({click.user for click in batch})
            stored = zip(users, await self._read("user", users), strict=True)
            deleted = {user: at for user, raw in stored if raw and (at := decode(raw).deleted_at) is not None}
            kept = [c for c in batch if c.user not in deleted or c.timestamp > deleted[c.user]]
            added += await self._add_clicks(kept) if kept else 0
        return added

    async def changes(self, cursor: Cursor | None) -> tuple[Cursor, list[str] | None]:
        """The items written since `cursor`; None if the feed cannot tell, and so any item may have changed."""
        end, entries = await self._feed(cursor.sequence if cursor else None)
        if cursor is None or cursor.epoch != end.epoch or len(entries) != end.sequence - cursor.sequence:
            return end, None
        return end, [key for entry in entries for key in decode_keys(entry)]

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _read(self, kind: Kind, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def _read_user(self, key: str, history_length: int) -> tuple[bytes | None, list[bytes]]: ...

    @abstractmethod
    async def _swap(self, kind: Kind, swaps: Sequence[Swap]) -> list[str]:
        """Write each record that still has its old value, and return the keys of the others.

        In the same atomic step, items join the feed and a deleted user's history goes.
        """

    @abstractmethod
    async def _add_clicks(self, clicks: Sequence[Click]) -> int:
        """Add entries that are not there yet, then keep each user's MAX_HISTORY latest."""

    @abstractmethod
    async def _feed(self, after: int | None) -> Feed: ...


def _merge(key: str, old: bytes | None, writes: list[Write]) -> tuple[Swap | None, int]:
    record, applied = decode(old) if old else Record(), 0
    for write in writes:
        if (result := apply(record, write)) is not None:
            record, applied = result, applied + 1
    new = encode(record)
    # An unchanged record is not written, so that a repeated load leaves the workers' caches warm.
    return Swap(key, old, new, record.deleted) if applied and (new != old or record.deleted) else None, applied
