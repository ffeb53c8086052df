"""Deletions that hold for ever: no load, restore or replayed event brings a deleted user or item back.

A deleted record becomes a tombstone, which expires after 30 days. A deletion mark never expires, and holds only a hash
of the id and the time. Marks share the key space of their records, under keys that no id can have, so one read finds
both a record and its mark.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from rankd.clock import MINUTE
from rankd.store.backend import CompareAndSwap
from rankd.store.journal import JournalEntry, encode_line
from rankd.store.records import (
    CLOCK_SKEW,
    RECORD_KINDS,
    UNWRITTEN,
    Record,
    RecordKind,
    after_deletion,
    decode,
    encode,
    record_stream,
)

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

_MARK_PREFIX = " deleted "  # an id never starts with a space
_ANY_MARK_FLAG = "any-deleted"
_UPGRADED_FLAG = "tombstones-marked"


class DeletionMark(msgspec.Struct, omit_defaults=True):
    """The permanent record of one deletion."""

    deleted_at: int
    active_at: int = 0  # the latest time in the deleted data, in case `deleted_at` turns out to be wrong


class RecordLookup(NamedTuple):
    """A key's stored value, and when its id was last deleted."""

    raw: bytes | None
    deleted_at: int | None

    def record(self) -> Record:
        """Decode the record, without whatever the deletion removed."""
        record = decode(self.raw) if self.raw else UNWRITTEN
        return record if self.deleted_at is None else after_deletion(record, self.deleted_at)


_NOT_FOUND = RecordLookup(None, None)
_decode_mark = msgspec.json.Decoder(DeletionMark).decode


def hash_id(key: str) -> str:
    """Return the hash that stands for a deleted id, so that the id itself need not be kept."""
    return xxh3_128_hexdigest(key.encode())


def is_deletion_mark(key: str) -> bool:
    """Say whether a key among the users or the items is a deletion mark's, and not a record's."""
    return key.startswith(_MARK_PREFIX)


def mark_entry(kind: RecordKind, key: str, raw: bytes, at: int) -> JournalEntry:
    """Return the journal entry for a stored deletion mark."""
    id_hash = key.removeprefix(_MARK_PREFIX)
    return JournalEntry("deletion", at, request=id_hash, type=kind, timestamp=_decode_mark(raw).deleted_at)


class Deletions:
    """Reads and writes a store's deletion marks."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._backend = store.backend

    async def look_up(self, kind: RecordKind, keys: Sequence[str]) -> list[RecordLookup]:
        """Read records together with their marks. A deletion that is dated in the future is corrected on the way."""
        stored = await self._backend.read(kind, [*keys, *[_MARK_PREFIX + hash_id(key) for key in keys]])
        now = self._store.clock()
        found = []
        corrected = {}
        for key, raw, raw_mark in zip(keys, stored, stored[len(keys) :], strict=False):
            if not raw_mark and not (raw and b'"deleted_at"' in raw):  # most records need not be decoded
                found.append(RecordLookup(raw, None) if raw else _NOT_FOUND)
                continue
            mark = _decode_mark(raw_mark) if raw_mark else None
            deleted_at, correction = _deletion_time(mark, decode(raw) if raw else None, now)
            if correction:
                corrected[hash_id(key)] = correction
            found.append(RecordLookup(raw, deleted_at))
        await self.mark(kind, corrected, journal=True)
        return found

    async def any_marked(self) -> bool:
        """Say whether the store has any mark. A load into a store without one need not look for them."""
        return await self._store.flag(_ANY_MARK_FLAG)

    async def mark(self, kind: RecordKind, marks: Mapping[str, DeletionMark], *, journal: bool = False) -> int:
        """Store marks, which are keyed by the hashes of their ids. Return how many changed the store.

        A mark replaces a stored one only if it is later, or if the stored one is dated in the future.
        """

        def step(key: str, mark: DeletionMark, old: bytes | None) -> tuple[CompareAndSwap | None, int]:
            now = self._store.clock()
            new = encode(mark)
            if old and (old == new or mark.deleted_at <= _decode_mark(old).deleted_at <= now + CLOCK_SKEW):
                return None, 0
            lines = encode_line(mark_entry(kind, key, new, now)) if journal else b""
            return CompareAndSwap(key, record_stream(kind, key), old, new, lines), 1

        if not marks:
            return 0
        await self._store.set_flag(_ANY_MARK_FLAG)
        by_key = {_MARK_PREFIX + id_hash: mark for id_hash, mark in marks.items()}
        return await self._store.update(kind, {key: partial(step, key, mark) for key, mark in by_key.items()})

    async def upgrade(self) -> None:
        """Mark and journal the tombstones of a release that had no marks, before they expire. It is done only once."""
        if await self._store.flag(_UPGRADED_FLAG):
            return
        for kind in RECORD_KINDS:
            async for page in self._backend.keys(kind):
                keys = [key for key in page if not is_deletion_mark(key)]
                found = zip(keys, await self.look_up(kind, keys), strict=True)
                marks = {hash_id(key): DeletionMark(at) for key, (_, at) in found if at is not None}
                await self.mark(kind, marks, journal=True)
        await self._store.set_flag(_UPGRADED_FLAG)


def _deletion_time(
    mark: DeletionMark | None, record: Record | None, now: int
) -> tuple[int | None, DeletionMark | None]:
    """Return when an id was last deleted, and a corrected mark if the stored time is in the future.

    Such a time came from a wrong clock. All that is known is that the deletion was made at some time before now.
    """
    limit = now + CLOCK_SKEW
    times = [stored.deleted_at for stored in (mark, record) if stored and stored.deleted_at is not None]
    if mark and mark.deleted_at > limit:
        at = max(now - MINUTE, mark.active_at if mark.active_at <= now else 0)
    elif times and min(times) > limit:
        at = now - MINUTE
    else:
        return max((time for time in times if time <= limit), default=None), None
    return at, DeletionMark(at)
