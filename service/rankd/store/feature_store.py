"""The online feature store: the rules for reading and writing it, whichever backend holds the data."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import batched, repeat
from typing import Any, NamedTuple

import msgspec

from rankd.clock import DAY, Clock
from rankd.slicing import yield_to_event_loop
from rankd.store import records
from rankd.store.aliases import alias_entry, decode_aliases
from rankd.store.backend import Backend, CompareAndSwap, KeySpace
from rankd.store.backfill.coverage import Coverage
from rankd.store.backfill.record_merge import FileRow, merge_file_row, merge_lost_record, without_loaded_values
from rankd.store.deletions import DeletionMark, Deletions, hash_id, is_deletion_mark, mark_entry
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
from rankd.store.records import (
    RECORD_KINDS,
    Record,
    RecordKind,
    RecordTooLarge,
    RecordWrite,
    decode,
    encode,
    record_stream,
)

BATCH = 1000  # the most values in one write to the backend
TOMBSTONE_TTL = 30 * DAY  # after this, only a hash of a deleted id is kept

_FILLED_FLAG = "filled"
_RESTORING_FLAG = "restoring"
_SAMPLE_PAGES = 5

# It takes a key's stored value, and returns the swap to make and the number of changes that the swap stands for.
type UpdateStep = Callable[[bytes | None], tuple[CompareAndSwap | None, int]]
# It takes a record, and returns the new record and the number of writes that count as stored.
type _RecordEdit = Callable[[Record], tuple[Record, int]]


class UserFeatures(NamedTuple):
    """A user's raw features, and by event type, the items of their histories and those events' times, newest first."""

    profile: dict[str, Any]
    histories: dict[str, list[str]]
    times: dict[str, list[int]]  # empty unless they were asked for


class FeedChange(msgspec.Struct, omit_defaults=True):
    """One line of the change feed, with which workers keep their caches fresh.

    It holds either the keys of items that were written, or the ids of counters and their new states.
    """

    items: list[str] = []
    ids: bytes = b""
    states: bytes = b""


_decode_changes = msgspec.json.Decoder(FeedChange).decode_lines


class FeatureStore:
    """Holds users' and items' raw features, users' histories, the journal of every change, and the change feed.

    Events are written by `rankd.ingest`, and counters are kept by `OnlineCounters`. Both build on this class.
    """

    def __init__(self, backend: Backend, clock: Clock) -> None:
        self.backend = backend
        self.clock = clock
        self.deletions = Deletions(self)
        self.coverage = Coverage(self)
        self._checked_for_old_release = False

    async def close(self) -> None:
        await self.backend.close()

    # Reading features

    async def read_user(self, key: str, lengths: Mapping[str, int], *, timed: bool = False) -> UserFeatures:
        """Return a user's profile and so many of the newest items of each event type's history, in one round trip."""
        record, histories, times = await self.backend.read_user(key, lengths, timed)
        items = dict(zip(lengths, map(items_of, histories), strict=True))
        return UserFeatures(_features(record), items, dict(zip(lengths, times, strict=timed)))

    async def items(self, keys: Sequence[str], *, quick: bool = False) -> list[dict[str, Any]]:
        """Return each item's features, which are empty for an item that is not stored."""
        return [_features(raw) for raw in await self.backend.read("item", keys, quick=quick)]

    async def record(self, kind: RecordKind, key: str) -> Record | None:
        """Return a whole record, or None if it is absent or deleted."""
        (raw,) = await self.backend.read(kind, [key])
        record = decode(raw) if raw else None
        return None if record is None or record.deleted else record

    async def deleted_users(self, users: list[str]) -> dict[str | None, int]:
        """Return the time of the last deletion for each of these users who has ever been deleted."""
        found = zip(users, await self.deletions.look_up("user", users), strict=True)
        return {user: at for user, (_, at) in found if at is not None}

    # Writing records and histories

    async def write(self, kind: RecordKind, writes: Sequence[RecordWrite]) -> int:
        """Store the puts, patches and deletes that no later write has superseded, and return their number.

        If a patch would make its record too large, it raises `RecordTooLarge` and stores nothing.
        """
        by_key: dict[str, list[RecordWrite]] = {}
        for write in writes:
            by_key.setdefault(write.key, []).append(write)
        edits = {key: partial(self._apply_writes, part) for key, part in by_key.items()}
        if len(edits) > BATCH:
            # A single batch is worked out whole before it is stored. Several need a dry run of their patches.
            for batch in batched({write.key for write in writes if write.mode == "patch"}, BATCH, strict=False):
                for key, found in zip(batch, await self.deletions.look_up(kind, batch), strict=True):
                    edits[key](found.record())
                await yield_to_event_loop()
        deletes = [write for write in writes if write.mode == "delete"]
        for delete in deletes:
            await self._prepare_delete(kind, delete)
        return await self._edit_records(kind, edits, deleting={delete.key for delete in deletes})

    async def add_history_entries(self, entries: Sequence[HistoryEntry]) -> int:
        """Add entries to histories without counting them as events, and return how many were new."""
        added = 0
        for start in range(0, len(entries), BATCH):
            if kept := await self.drop_deleted_entries(entries[start : start + BATCH]):
                now = self.clock()
                added += await self.backend.add_history_entries(
                    kept, [encode_line(entry.to_journal(now)) for entry in kept]
                )
        return added

    async def drop_deleted_entries(self, entries: Sequence[HistoryEntry]) -> list[HistoryEntry]:
        """Return the history entries without those that are dated before their user was deleted."""
        deleted = await self.deleted_users(list({entry.user for entry in entries}))
        return [entry for entry in entries if entry.user not in deleted or entry.timestamp > deleted[entry.user]]

    # Reading the journal and the change feed

    async def read(self, streams: Sequence[str], cursor: Cursor | None, size: int) -> JournalPage:
        """Read about `size` bytes of each stream, from the cursor or else from the beginning."""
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
        """Return the next cursor, and the change feed since `cursor`.

        The changes are None if the feed cannot tell them. The caller must then assume that anything has changed.
        """
        page = await self.read([FEED], cursor, 2 * FEED_BYTES if cursor else 0)
        if not cursor or page.emptied or page.gaps:
            return page.end, None
        return page.next, _decode_changes(page.lines)

    async def contents(self) -> AsyncIterator[list[JournalEntry]]:
        """Yield a snapshot of every record, deletion, history and alias, as journal entries that would rebuild them."""
        for kind in RECORD_KINDS:
            async for keys in self.backend.keys(kind):
                stored = zip(keys, await self.backend.read(kind, keys), strict=True)
                now = self.clock()
                yield [
                    mark_entry(kind, key, raw, now)
                    if is_deletion_mark(key)
                    else records.to_journal(kind, key, now, decode(raw))
                    for key, raw in stored
                    if raw
                ]
        async for users in self.backend.keys("click"):
            yield [entry.to_journal(self.clock()) for user in users for entry in await self.backend.read_history(user)]
        async for users in self.backend.keys("alias"):
            stored = zip(users, await self.backend.read("alias", users), strict=True)
            yield [alias_entry(user, alias, self.clock()) for user, raw in stored for alias in decode_aliases(raw)]

    # Backfilling, for `rankd load` and `rankd restore`

    async def load_records(
        self,
        kind: RecordKind,
        keys: list[str],
        features: list[str],
        times: list[int],
        dated: Sequence[bool] = (),
        columns: Collection[str] = (),
    ) -> int:
        """Load one batch of rows from the data files, and return how many records now hold all of their row's values.

        The keys must be distinct, and each row's features are JSON text. `FileRow` explains the other arguments.
        """
        # Most rows are new, so all are first written as new records without being decoded.
        values = records.encode_loaded(features, times)
        now = self.clock()
        entries = map(records.record_entry, repeat(kind), keys, repeat(now), features, times, repeat(None))
        streams = repeat(ITEMS) if kind == "item" else map(stream_of, keys)
        swaps = list(map(CompareAndSwap, keys, streams, repeat(None), values, map(encode_line, entries)))
        existing: dict[str, bytes | None] = {}
        if await self.deletions.any_marked():
            found = zip(keys, await self.deletions.look_up(kind, keys), strict=True)
            existing = {key: raw for key, (raw, deleted_at) in found if raw or deleted_at is not None}
            swaps = [swap for swap in swaps if swap.key not in existing]
        if swaps:
            existing |= await self.backend.swap(kind, swaps, _feed_line(kind, [swap.key for swap in swaps]))

        # The other rows are merged with what the store holds.
        edits: dict[str, _RecordEdit] = {}
        for k, key in enumerate(keys if existing else ()):
            if key in existing and existing[key] != values[k]:
                row = FileRow(msgspec.json.decode(features[k]), times[k], k < len(dated) and bool(dated[k]), columns)
                edits[key] = partial(self._apply_file_row, row)
        return len(keys) - len(edits) + await self._edit_records(kind, edits)

    async def restore_records(self, kind: RecordKind, lost: Mapping[str, Record]) -> int:
        """Restore records that the store has lost, and return how many changed. Writes since the loss win."""

        def edit(lost_record: Record, record: Record) -> tuple[Record, int]:
            merged = merge_lost_record(record, lost_record)
            return merged, merged != record

        return await self._edit_records(kind, {key: partial(edit, record) for key, record in lost.items()})

    async def delete_again(self, kind: RecordKind, key: str) -> None:
        """Remove what the store accepted for a deleted id while it lacked the deletion's mark. Later writes stay."""
        ((raw, deleted_at),) = await self.deletions.look_up(kind, [key])
        if deleted_at is None:
            return
        stored = decode(raw) if raw else records.tombstone(deleted_at)
        written = stored if stored.deleted_at is not None else without_loaded_values(stored)
        kept = records.after_deletion(written, deleted_at)
        history = await self.backend.read_history(key) if kind == "user" else []
        later = [entry for entry in history if entry.timestamp > deleted_at]
        if len(later) < len(history) or (kept.deleted and not stored.deleted):
            await self._edit_records(kind, {key: lambda _: (records.tombstone(deleted_at), 1)}, deleting=[key])
            await self.restore_records(kind, {} if kept.deleted else {key: kept})
            await self.add_history_entries(later)
        elif kept.features != stored.features:
            await self.backend.swap(kind, [self._record_swap(kind, key, raw, kept, False)], _feed_line(kind, [key]))

    async def is_filled(self) -> bool:
        """Say whether the store has been loaded or restored since it was last empty."""
        filled, restoring = await self.backend.read("state", [_FILLED_FLAG, _RESTORING_FLAG])
        if not filled and not restoring and not self._checked_for_old_release:
            # An earlier release set no flag after a load, so a store with that release's records counts as filled.
            if await self._has_records_of_old_release():
                await self.mark_filled()
                return True
            self._checked_for_old_release = True
        return filled is not None

    async def mark_filled(self) -> None:
        """Record that a load or a restore has finished."""
        await self.set_flag(_FILLED_FLAG)

    async def mark_restoring(self) -> None:
        """Record that a restore has begun, so that an earlier release's records no longer show a filled store."""
        await self.set_flag(_RESTORING_FLAG)

    # Building blocks for the other modules of the store, and for `rankd.ingest`

    async def update(self, space: KeySpace, steps: Mapping[str, UpdateStep]) -> int:
        """Change each key by compare-and-swap, and return the sum of the steps' counts.

        A step runs again if another writer changed its key meanwhile. A swap whose count is 0 is not made.
        """
        total = 0
        for batch in batched(steps, BATCH, strict=False):
            # Most deduplication keys are new, so they are not read first. A failed swap returns the stored value.
            stored = [None] * len(batch) if space == "seen" else await self.backend.read(space, batch)
            pending = dict(zip(batch, stored, strict=True))
            while pending:
                results = {key: steps[key](old) for key, old in pending.items()}
                swaps = [swap for swap, count in results.values() if swap and count]
                feed = _feed_line(space, [swap.key for swap in swaps])
                pending = await self.backend.swap(space, swaps, feed) if swaps else {}
                total += sum(count for key, (_, count) in results.items() if key not in pending)
        return total

    async def flag(self, name: str) -> bool:
        """Say whether a flag is set."""
        return (await self.backend.read("state", [name]))[0] is not None

    async def set_flag(self, name: str) -> None:
        """Set a flag, which then stays until the store is emptied."""
        await self.update("state", {name: lambda old: (CompareAndSwap(name, ITEMS, old, b"1"), old is None)})

    async def sample_keys(self, space: KeySpace) -> list[str]:
        """Return some keys of a key space, at a bounded cost. It may find none if they are very few among others."""
        pages = self.backend.keys(space)
        for _ in range(_SAMPLE_PAGES):
            keys = await anext(pages, None)
            if keys is None:
                break
            if keys:
                return keys
        return []

    async def _has_records_of_old_release(self) -> bool:
        for kind in RECORD_KINDS:
            keys = [key for key in await self.sample_keys(kind) if not is_deletion_mark(key)][:100]
            found = [decode(raw) for raw in await self.backend.read(kind, keys) if raw]
            if any(record.loaded is False and record.deleted_at is None for record in found):
                return True
        return False

    async def _prepare_delete(self, kind: RecordKind, delete: RecordWrite) -> None:
        """Store the deletion marks, and delete a user's aliases.

        This comes before the record itself is deleted, so that a retry after a failure still finds the aliases.
        """
        key = delete.key
        ((raw, _),) = await self.deletions.look_up(kind, [key])
        times = [decode(raw).updated_at if raw else 0]
        aliases: list[str] = []
        if kind == "user":
            times += [entry.timestamp for entry in await self.backend.read_history(key)]
            aliases = decode_aliases((await self.backend.read("alias", [key]))[0])
        mark = DeletionMark(delete.updated_at, max(times))
        await self.deletions.mark(kind, dict.fromkeys(map(hash_id, [key, *aliases]), mark))
        if aliases:
            edits = dict.fromkeys(aliases, partial(self._apply_writes, [delete]))
            await self._edit_records(kind, edits, deleting=aliases)
            # A swap cannot remove a key, so the list is emptied and expires at once.
            await self.update("alias", {key: lambda old: (CompareAndSwap(key, ITEMS, old, b"[]", ttl_ms=1), 1)})

    def _apply_writes(self, writes: list[RecordWrite], record: Record) -> tuple[Record, int]:
        """Return the record after one key's writes, and the number of them that were not superseded."""
        now = self.clock()
        applied = 0
        for write in writes:
            result = records.apply_write(records.without_future_times(record, now, write.updated_at), write)
            if result is not None:
                record = result
                applied += 1
            if write.mode == "patch" and len(record.features) > records.MAX_FEATURES:
                break
        if (
            applied
            and write.mode == "patch"
            and (reason := records.exceeded_limit(record.features, encode(record.features)))
        ):
            raise RecordTooLarge(write, reason)
        return record, applied

    def _apply_file_row(self, row: FileRow, record: Record) -> tuple[Record, int]:
        """Return the record after a load, and 1 if it now holds all of the row's values."""
        if record.loaded is True and record.features == row.features:
            return record, 1
        now = self.clock()
        new = merge_file_row(records.without_future_times(record, now, now), row)
        if new.deleted or (
            new.features != record.features and records.exceeded_limit(new.features, encode(new.features))
        ):
            return record, 0
        return new, row.features.items() <= new.features.items()

    async def _edit_records(
        self, kind: RecordKind, edits: Mapping[str, _RecordEdit], deleting: Collection[str] = ()
    ) -> int:
        """Change records by compare-and-swap, as `update` does, and journal each change.

        An edit sees its record with the deletion mark applied. The users in `deleting` lose their histories too.
        """
        total = 0
        for batch in batched(edits, BATCH, strict=False):
            pending: Sequence[str] = batch
            while pending:
                swaps = []
                counts: dict[str, int] = {}
                for key, found in zip(pending, await self.deletions.look_up(kind, pending), strict=True):
                    before = found.record()
                    record, counts[key] = edits[key](before)
                    # A repeated write changes nothing, and leaves the workers' caches warm.
                    if key in deleting or (record is not before and encode(record) != encode(before)):
                        swaps.append(self._record_swap(kind, key, found.raw, record, key in deleting))
                feed = _feed_line(kind, [swap.key for swap in swaps])
                pending = list(await self.backend.swap(kind, swaps, feed)) if swaps else []
                total += sum(counts.values()) - sum(counts[key] for key in pending)
            await (
                yield_to_event_loop()
            )  # SQLite is read on the event loop, so a batch that changes nothing lets no one else run
        return total

    def _record_swap(
        self, kind: RecordKind, key: str, old: bytes | None, record: Record, deleting: bool
    ) -> CompareAndSwap:
        """Return the swap that stores and journals a record."""
        line = encode_line(records.to_journal(kind, key, self.clock(), record))
        ttl = TOMBSTONE_TTL if record.deleted else 0
        user = key if kind == "user" else ""
        forget = deleting and bool(user)
        return CompareAndSwap(key, record_stream(kind, key), old, encode(record), line, ttl, user, forget=forget)


def _features(raw: bytes | None) -> dict[str, Any]:
    return decode(raw).features if raw else {}


def _feed_line(space: KeySpace, keys: list[str]) -> bytes:
    """Return the change feed's line for a write of these keys. Only items need one, since workers cache no users."""
    return encode_lines([FeedChange(keys)]) if space == "item" and keys and not is_deletion_mark(keys[0]) else b""
