"""What every store does, whichever backend holds it."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import batched, islice, repeat
from typing import Any

import msgspec

from rankd.clock import DAY, Clock
from rankd.slicing import give_way
from rankd.store import events, records
from rankd.store.backend import Backend, CompareAndSwap, Space
from rankd.store.coverage import Coverage
from rankd.store.deletions import DeletionMark, Deletions, hashed, is_mark, mark_entry, stream_for
from rankd.store.history import HistoryEntry, items_of
from rankd.store.journal import (
    FEED,
    FEED_BYTES,
    ITEMS,
    Cursor,
    JournalEntry,
    JournalPage,
    encode_line,
    encode_lines,
    stream_of,
)
from rankd.store.merging import FileRow, with_earlier, with_row, without_loaded
from rankd.store.receiving import StoredEvents, receive
from rankd.store.records import KINDS, Kind, Record, RecordTooLarge, RecordWrite, decode, encode

BATCH = 1000  # values in one atomic step
TOMBSTONE_LIFE = 30 * DAY  # after this, only a hash of a deleted id is kept

_FILLED, _RESTORING = "filled", "restoring"
_SAMPLE_PAGES = 5

Step = Callable[
    [bytes | None], tuple[CompareAndSwap | None, int]
]  # from a value to its change, and what that counts as
_Edit = Callable[[Record], tuple[Record, int]]  # the same for a record


class FeedChange(msgspec.Struct, omit_defaults=True):
    """A line of the feed: items that were written, or counters' ids and their new states."""

    items: list[str] = []
    ids: bytes = b""
    states: bytes = b""


_decode_changes = msgspec.json.Decoder(FeedChange).decode_lines


def _features(raw: bytes | None) -> dict[str, Any]:
    return decode(raw).features if raw else {}


class FeatureStore:
    """Raw features of users and items, click histories, the journal of all that changed them, and the workers' feed."""

    def __init__(self, backend: Backend, clock: Clock) -> None:
        self.backend, self.clock = backend, clock
        self.deletions, self.coverage = Deletions(self), Coverage(self)
        self._may_be_old = True

    async def close(self) -> None:
        await self.backend.close()

    async def user_with(
        self, key: str, types: Sequence[str], length: int, times: list[int] | None = None
    ) -> tuple[dict[str, Any], list[list[str]]]:
        """A profile and each type's history, newest first, in one round trip. `times` gets the first one's."""
        raw, histories, found = await self.backend.read_user(key, types if length else (), length, times is not None)
        if times is not None:
            times += found
        return _features(raw), list(map(items_of, histories)) if length else [[] for _ in types]

    async def items(self, keys: Sequence[str], *, quick: bool = False) -> list[dict[str, Any]]:
        """Each item's features; none for an item that is not stored."""
        return [_features(raw) for raw in await self.backend.read("item", keys, quick=quick)]

    async def record(self, kind: Kind, key: str) -> Record | None:
        (raw,) = await self.backend.read(kind, [key])
        return record if raw and not (record := decode(raw)).deleted else None

    async def write(self, kind: Kind, writes: Sequence[RecordWrite]) -> int:
        """Store the writes that no later one has superseded, and count them. After RecordTooLarge none is stored."""
        grouped: dict[str, list[RecordWrite]] = {}
        for write in writes:
            grouped.setdefault(write.key, []).append(write)
        edits = {key: partial(self._written, part) for key, part in grouped.items()}
        if len(edits) > BATCH:  # a single batch is worked out whole before it is stored
            for batch in batched({write.key for write in writes if write.mode == "patch"}, BATCH, strict=False):
                for key, found in zip(batch, await self.deletions.find(kind, batch), strict=True):
                    edits[key](found.record())
                await give_way()
        for write in (write for write in writes if write.mode == "delete"):
            await self._prepare_delete(kind, write)
        return await self._edit(kind, edits, forget={write.key for write in writes if write.mode == "delete"})

    async def put_encoded(
        self,
        kind: Kind,
        keys: list[str],
        features: list[str],
        times: list[int],
        dated: Sequence[bool] = (),
        columns: Collection[str] = (),
    ) -> int:
        """Load one batch of the files' rows, with distinct keys and their features as JSON. `FileRow` explains the rest.

        It counts the records that now have all of their row's values, and is quick where they are new.
        """
        values, now = records.encode_new(features, times), self.clock()
        lines = map(encode_line, map(records.entry_of, repeat(kind), keys, repeat(now), features, times, repeat(None)))
        streams = repeat(ITEMS) if kind == "item" else map(stream_of, keys)
        swaps, found = list(map(CompareAndSwap, keys, streams, repeat(None), values, lines)), dict[str, bytes | None]()
        if await self.deletions.exist():
            known = zip(keys, await self.deletions.find(kind, keys), strict=True)
            found = {key: raw for key, (raw, deleted_at) in known if raw or deleted_at is not None}
            swaps = [swap for swap in swaps if swap.key not in found]
        if swaps:
            found |= await self.backend.swap(kind, swaps, _feed(kind, [swap.key for swap in swaps]))
        edits = {
            key: partial(
                self._loaded, FileRow(msgspec.json.decode(features[k]), times[k], any(dated[k : k + 1]), columns)
            )
            for k, key in enumerate(keys if found else ())
            if key in found and found[key] != values[k]
        }
        return len(keys) - len(edits) + await self._edit(kind, edits)

    async def put_earlier(self, kind: Kind, earlier: Mapping[str, Record]) -> int:
        """Bring back records that the store has lost, under the writes since, and count those that change anything."""

        def edit(lost: Record, record: Record) -> tuple[Record, int]:
            return (new := with_earlier(record, lost)), new != record

        return await self._edit(kind, {key: partial(edit, lost) for key, lost in earlier.items()})

    async def delete_again(self, kind: Kind, key: str) -> None:
        """Remove what the store took for an id while it had no mark of the id's deletion. Later writes stay."""
        ((raw, at),) = await self.deletions.find(kind, [key])
        if at is None:
            return
        stored = decode(raw) if raw else records.tombstone(at)
        kept = records.after_deletion(stored if stored.deleted_at is not None else without_loaded(stored), at)
        clicks = await self.backend.clicks(key) if kind == "user" else []
        later = [click for click in clicks if click.timestamp > at]
        if len(later) < len(clicks) or (kept.deleted and not stored.deleted):
            await self._edit(kind, {key: lambda _: (records.tombstone(at), 1)}, forget=[key])
            await self.put_earlier(kind, {} if kept.deleted else {key: kept})
            await self.add_clicks(later)
        elif kept.features != stored.features:
            await self.backend.swap(kind, [self._swap(kind, key, raw, kept, False)], _feed(kind, [key]))

    async def add_events(self, sent: Sequence[events.ValidEvent]) -> StoredEvents:
        """Journal the events that are new, and add their clicks to histories."""
        await self.coverage.add_live([event.entry for event in sent])
        return await receive(self, sent)

    async def add_clicks(self, clicks: Sequence[HistoryEntry]) -> int:
        """Add to histories alone, and count the clicks that are new. Those from before a user's delete stay deleted."""
        added = 0
        for start in range(0, len(clicks), BATCH):
            batch = clicks[start : start + BATCH]
            deleted, now = await self.deleted_users(list({click.user for click in batch})), self.clock()
            if kept := [c for c in batch if c.user not in deleted or c.timestamp > deleted[c.user]]:
                added += await self.backend.add_clicks(kept, [encode_line(c.journalled(now)) for c in kept])
        return added

    async def update(self, space: Space, steps: Mapping[str, Step]) -> int:
        """Change values by compare-and-swap. One that another writer changed meanwhile is worked out again."""
        total, keys = 0, iter(steps)
        while batch := list(islice(keys, BATCH)):
            stored = [None] * len(batch) if space == "seen" else await self.backend.read(space, batch)
            pending = dict(zip(batch, stored, strict=True))
            while pending:
                results = {key: steps[key](old) for key, old in pending.items()}
                swaps = [swap for swap, count in results.values() if swap and count]
                feed = _feed(space, [swap.key for swap in swaps])
                pending = await self.backend.swap(space, swaps, feed) if swaps else {}
                total += sum(count for key, (_, count) in results.items() if key not in pending)
        return total

    async def read(self, streams: Sequence[str], cursor: Cursor | None, size: int) -> JournalPage:
        """About `size` bytes of each stream, from the cursor or else from the beginning."""
        offsets = {stream: cursor.offsets.get(stream, 0) if cursor else 0 for stream in streams}
        epoch, chunks = await self.backend.chunks(offsets, size)
        if cursor and cursor.epoch != epoch:
            return (await self.read(streams, None, size))._replace(emptied=True)
        return JournalPage(
            next=Cursor(epoch, {stream: chunk.start + len(chunk.lines) for stream, chunk in chunks.items()}),
            end=Cursor(epoch, {stream: chunk.end for stream, chunk in chunks.items()}),
            lines=b"".join(chunk.lines for chunk in chunks.values()),
            emptied=False,
            gaps={stream for stream, chunk in chunks.items() if chunk.start != offsets[stream]},
        )

    async def changes(self, cursor: Cursor | None) -> tuple[Cursor, list[FeedChange] | None]:
        """The feed since `cursor`; None if it cannot tell, and so anything may have changed."""
        page = await self.read([FEED], cursor, 2 * FEED_BYTES if cursor else 0)
        return (page.end, None) if not cursor or page.emptied or page.gaps else (page.next, _decode_changes(page.lines))

    async def contents(self) -> AsyncIterator[list[JournalEntry]]:
        """Every record, deletion, history and link to an anonymous id, as the entries that would make them."""
        for kind in KINDS:
            async for keys in self.backend.keys(kind):
                stored, now = zip(keys, await self.backend.read(kind, keys), strict=True), self.clock()
                yield [
                    mark_entry(kind, key, raw, now) if is_mark(key) else records.journalled(kind, key, now, decode(raw))
                    for key, raw in stored
                    if raw
                ]
        async for users in self.backend.keys("click"):
            yield [click.journalled(self.clock()) for user in users for click in await self.backend.clicks(user)]
        async for users in self.backend.keys("alias"):
            stored = zip(users, await self.backend.read("alias", users), strict=True)
            yield [alias_entry(user, alias, self.clock()) for user, raw in stored for alias in aliases_in(raw)]

    async def is_filled(self) -> bool:
        """Whether it has been loaded or restored since it was last empty.

        An earlier release left no note of its loads, so a store counts as filled if that release wrote its records.
        """
        filled, restoring = await self.backend.read("state", [_FILLED, _RESTORING])
        if not filled and not restoring and self._may_be_old:
            for kind in KINDS:
                keys = [key for key in await self.sample(kind) if not is_mark(key)][:100]
                found = [decode(raw) for raw in await self.backend.read(kind, keys) if raw]
                if any(record.loaded is False and record.deleted_at is None for record in found):
                    await self.mark_filled()
                    return True
            self._may_be_old = False
        return filled is not None

    async def mark_filled(self) -> None:
        await self.set_flag(_FILLED)

    async def mark_restoring(self) -> None:
        """From now on, records of an earlier release do not show that the store is filled."""
        await self.set_flag(_RESTORING)

    async def flag(self, name: str) -> bool:
        return (await self.backend.read("state", [name]))[0] is not None

    async def set_flag(self, name: str) -> None:
        await self.update("state", {name: lambda old: (CompareAndSwap(name, ITEMS, old, b"1"), old is None)})

    async def sample(self, space: Space) -> list[str]:
        """Some keys, at a bounded cost. It may find none where they are very few among others."""
        pages = self.backend.keys(space)
        for _ in range(_SAMPLE_PAGES):
            if (keys := await anext(pages, None)) != []:
                return keys or []
        return []

    async def deleted_users(self, users: list[str]) -> dict[str | None, int]:
        found = zip(users, await self.deletions.find("user", users), strict=True)
        return {user: at for user, (_, at) in found if at is not None}

    async def _prepare_delete(self, kind: Kind, delete: RecordWrite) -> None:
        """The mark and the anonymous ids that were joined to a user's go first, so that a retry still finds them."""
        key, ((raw, _),) = delete.key, await self.deletions.find(kind, [delete.key])
        times = [click.timestamp for click in await self.backend.clicks(key)] if kind == "user" else []
        mark = DeletionMark(delete.updated_at, max([*times, decode(raw).updated_at if raw else 0]))
        aliases = aliases_in((await self.backend.read("alias", [key]))[0]) if kind == "user" else []
        await self.deletions.mark(kind, dict.fromkeys(map(hashed, [key, *aliases]), mark))
        if aliases:
            await self._edit(kind, dict.fromkeys(aliases, partial(self._written, [delete])), forget=aliases)
            await self.update("alias", {key: lambda old: (CompareAndSwap(key, ITEMS, old, b"[]", life=1), 1)})

    def _written(self, writes: list[RecordWrite], record: Record) -> tuple[Record, int]:
        applied, now = 0, self.clock()
        for write in writes:
            result = records.apply(records.without_future(record, now, write.updated_at), write)
            if result is not None:
                record, applied = result, applied + 1
            if write.mode == "patch" and len(record.features) > records.MAX_FEATURES:
                break
        if applied and write.mode == "patch" and (reason := records.excess(record.features, encode(record.features))):
            raise RecordTooLarge(write, reason)
        return record, applied

    def _loaded(self, row: FileRow, record: Record) -> tuple[Record, int]:
        if record.loaded is True and record.features == row.features:
            return record, 1
        new = with_row(records.without_future(record, self.clock(), self.clock()), row)
        if new.deleted or (new.features != record.features and records.excess(new.features, encode(new.features))):
            return record, 0
        return new, row.features.items() <= new.features.items()

    async def _edit(self, kind: Kind, edits: Mapping[str, _Edit], forget: Collection[str] = ()) -> int:
        """As `update`, for records, with the deletions that their marks tell of. `forget` are being deleted."""
        total = 0
        for batch in batched(edits, BATCH, strict=False):
            pending: Sequence[str] = batch
            while pending:
                swaps, counts = [], {}
                for key, found in zip(pending, await self.deletions.find(kind, pending), strict=True):
                    before = found.record()
                    record, counts[key] = edits[key](before)
                    # A repeated write changes nothing, and leaves the workers' caches warm.
                    if key in forget or (record is not before and encode(record) != encode(before)):
                        swaps.append(self._swap(kind, key, found.raw, record, key in forget))
                feed = _feed(kind, [swap.key for swap in swaps])
                pending = list(await self.backend.swap(kind, swaps, feed)) if swaps else []
                total += sum(counts.values()) - sum(counts[key] for key in pending)
            await give_way()  # SQLite is read on the event loop, so a batch that changes nothing never waits
        return total

    def _swap(self, kind: Kind, key: str, old: bytes | None, record: Record, forget: bool) -> CompareAndSwap:
        lines, life = encode_line(records.journalled(kind, key, self.clock(), record)), TOMBSTONE_LIFE * record.deleted
        user = key if kind == "user" else ""
        forget = forget and bool(user)
        return CompareAndSwap(key, stream_for(kind, key), old, encode(record), lines, life, user, forget=forget)


def aliases_in(raw: bytes | None) -> list[str]:
    return msgspec.json.decode(raw or b"[]", type=list[str])


def alias_entry(user: str, alias: str, at: int) -> JournalEntry:
    return JournalEntry("alias", at, user, type="identify", data=alias)


def _feed(space: Space, keys: list[str]) -> bytes:
    return encode_lines([FeedChange(keys)]) if space == "item" and keys and not is_mark(keys[0]) else b""
