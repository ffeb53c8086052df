"""Deletions that hold for ever.

A deleted record is a tombstone for 30 days. Its mark lasts: a hash of the id, and the time. The mark lies among the
records of its kind, under a key that no id can have, so one read finds a record and its mark.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from rankd.clock import MINUTE
from rankd.store.backend import CompareAndSwap
from rankd.store.journal import ITEMS, JournalEntry, encode_line, stream_of
from rankd.store.records import CLOCK_SKEW, KINDS, UNWRITTEN, Kind, Record, after_deletion, decode, encode

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

_PREFIX = " deleted "  # an id never starts with a space
_ANY, _UPGRADED = "any-deleted", "tombstones-marked"


class DeletionMark(msgspec.Struct, omit_defaults=True):
    deleted_at: int
    active_at: int = 0  # the latest time in what was deleted, in case `deleted_at` turns out to be wrong


class RecordLookup(NamedTuple):
    raw: bytes | None
    deleted_at: int | None

    def record(self) -> Record:
        record = decode(self.raw) if self.raw else UNWRITTEN
        return record if self.deleted_at is None else after_deletion(record, self.deleted_at)


_NOTHING = RecordLookup(None, None)
_decode_mark = msgspec.json.Decoder(DeletionMark).decode


def hashed(key: str) -> str:
    return xxh3_128_hexdigest(key.encode())


def is_mark(key: str) -> bool:
    return key.startswith(_PREFIX)


def mark_entry(kind: Kind, key: str, raw: bytes, at: int) -> JournalEntry:
    return JournalEntry("deletion", at, None, key.removeprefix(_PREFIX), kind, timestamp=_decode_mark(raw).deleted_at)


def stream_for(kind: Kind, key: str) -> str:
    return ITEMS if kind == "item" else stream_of(key)


class Deletions:
    def __init__(self, store: FeatureStore) -> None:
        self._store, self._backend = store, store.backend

    async def find(self, kind: Kind, keys: Sequence[str]) -> list[RecordLookup]:
        """Each stored value, and when its id was last deleted."""
        stored = await self._backend.read(kind, [*keys, *[_PREFIX + hashed(key) for key in keys]])
        found, corrected, now = [], {}, self._store.clock()
        for key, raw, marked in zip(keys, stored, stored[len(keys) :], strict=False):
            if not marked and not (raw and b'"deleted_at"' in raw):
                found.append(RecordLookup(raw, None) if raw else _NOTHING)
                continue
            mark = _decode_mark(marked) if marked else None
            times = [
                one.deleted_at for one in (mark, decode(raw) if raw else None) if one and one.deleted_at is not None
            ]
            if mark and mark.deleted_at > now + CLOCK_SKEW:  # it came through a wrong clock, at some time before now
                times = [max(now - MINUTE, mark.active_at if mark.active_at <= now else 0)]
                corrected[hashed(key)] = DeletionMark(times[0])
            elif times and min(times) > now + CLOCK_SKEW:
                times = [now - MINUTE]
                corrected[hashed(key)] = DeletionMark(times[0])
            found.append(RecordLookup(raw, max((at for at in times if at <= now + CLOCK_SKEW), default=None)))
        await self.mark(kind, corrected, journal=True)
        return found

    async def exist(self) -> bool:
        """Whether anything has a mark. A load into a store without any need not look for them."""
        return await self._store.flag(_ANY)

    async def mark(self, kind: Kind, marks: Mapping[str, DeletionMark], *, journal: bool = False) -> int:
        """Set marks by the hashes of their ids, and count those that are new or later."""

        def step(key: str, mark: DeletionMark, old: bytes | None) -> tuple[CompareAndSwap | None, int]:
            now, new = self._store.clock(), encode(mark)
            if old and (old == new or mark.deleted_at <= _decode_mark(old).deleted_at <= now + CLOCK_SKEW):
                return None, 0
            lines = encode_line(mark_entry(kind, key, new, now)) if journal else b""
            return CompareAndSwap(key, stream_for(kind, key), old, new, lines), 1

        if not marks:
            return 0
        await self._store.set_flag(_ANY)
        return await self._store.update(kind, {_PREFIX + k: partial(step, _PREFIX + k, m) for k, m in marks.items()})

    async def upgrade(self) -> None:
        """Once for each store, mark and journal the tombstones of a release that had no marks, before they expire."""
        if await self._store.flag(_UPGRADED):
            return
        for kind in KINDS:
            async for keys in self._backend.keys(kind):
                keys = [key for key in keys if not is_mark(key)]
                found = zip(keys, await self.find(kind, keys), strict=True)
                marks = {hashed(key): DeletionMark(at) for key, (_, at) in found if at is not None}
                await self.mark(kind, marks, journal=True)
        await self._store.set_flag(_UPGRADED)
