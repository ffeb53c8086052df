"""What every store does, whichever backend holds it."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any

import msgspec

from rankd.clock import DAY, Clock
from rankd.store import events
from rankd.store.backend import Backend, Space, Swap
from rankd.store.history import Click, items_of
from rankd.store.journal import FEED, FEED_BYTES, ITEMS, Cursor, Entry, Page, encode_line, encode_lines, stream_of
from rankd.store.receiving import Added, receive
from rankd.store.records import Kind, Record, Write, apply, as_json, decode, encode, encode_new

BATCH = 1000  # values in one atomic step
TOMBSTONE_LIFE = 30 * DAY  # how long a delete holds off writes that are older than it

_FILLED = "filled"

Step = Callable[[bytes | None], tuple[Swap | None, int]]  # from a value to its change, and what that counts as


class Change(msgspec.Struct, omit_defaults=True):
    """A line of the feed: items that were written, or counters' ids and their new states."""

    items: list[str] = []
    ids: bytes = b""
    states: bytes = b""


_decode_changes = msgspec.json.Decoder(Change).decode_lines


def _features(raw: bytes | None) -> dict[str, Any]:
    return decode(raw).features if raw else {}


class Store:
    """Raw features of users and items, click histories, the journal of all that changed them, and the workers' feed."""

    def __init__(self, backend: Backend, clock: Clock) -> None:
        self.backend, self.clock = backend, clock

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

    async def write(self, kind: Kind, writes: Sequence[Write]) -> int:
        """Store the writes that no later one has superseded, and count them."""
        for write in (write for write in writes if write.mode == "delete" and kind == "user"):
            await self._delete_aliases(write)
        grouped: dict[str, list[Write]] = {}
        for write in writes:
            grouped.setdefault(write.key, []).append(write)
        return await self.update(kind, {key: partial(self._merge, kind, part) for key, part in grouped.items()})

    async def put_encoded(self, kind: Kind, keys: list[str], features: list[str], times: list[int]) -> int:
        """As `write`, for one batch of distinct keys with their features as JSON. It is quick where they are new."""
        values, now = encode_new(features, times), self.clock()
        lines = [encode_line(_entry(kind, key, now, data)) for key, data in zip(keys, features, strict=True)]
        streams = repeat(ITEMS) if kind == "item" else map(stream_of, keys)
        swaps = list(map(Swap, keys, streams, repeat(None), values, lines))
        found = await self.backend.swap(kind, swaps, _feed(kind, keys))
        others = [k for k, key in enumerate(keys) if key in found and found[key] != values[k]]
        writes = [Write(keys[k], msgspec.json.decode(features[k]), times[k]) for k in others]
        return len(keys) - len(writes) + await self.write(kind, writes)

    async def add_events(self, sent: Sequence[events.Event]) -> Added:
        """Journal the events that are new, and add their clicks to histories."""
        return await receive(self, sent)

    async def add_clicks(self, clicks: Sequence[Click]) -> int:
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

    async def read(self, streams: Sequence[str], cursor: Cursor | None, size: int) -> Page:
        """About `size` bytes of each stream, from the cursor or else from the beginning."""
        offsets = {stream: cursor.offsets.get(stream, 0) if cursor else 0 for stream in streams}
        epoch, chunks = await self.backend.chunks(offsets, size)
        if cursor and cursor.epoch != epoch:
            return (await self.read(streams, None, size))._replace(emptied=True)
        return Page(
            next=Cursor(epoch, {stream: chunk.start + len(chunk.lines) for stream, chunk in chunks.items()}),
            end=Cursor(epoch, {stream: chunk.end for stream, chunk in chunks.items()}),
            lines=b"".join(chunk.lines for chunk in chunks.values()),
            emptied=False,
            gaps={stream for stream, chunk in chunks.items() if chunk.start != offsets[stream]},
        )

    async def changes(self, cursor: Cursor | None) -> tuple[Cursor, list[Change] | None]:
        """The feed since `cursor`; None if it cannot tell, and so anything may have changed."""
        page = await self.read([FEED], cursor, 2 * FEED_BYTES if cursor else 0)
        return (page.end, None) if not cursor or page.emptied or page.gaps else (page.next, _decode_changes(page.lines))

    async def contents(self) -> AsyncIterator[list[Entry]]:
        """Every record and history, as the entries that would make them."""
        kind: Kind
        for kind in ("user", "item"):
            async for keys in self.backend.keys(kind):
                records = zip(keys, await self.backend.read(kind, keys), strict=True)
                yield [_entry(kind, key, self.clock(), as_json(decode(raw))) for key, raw in records if raw]
        async for users in self.backend.keys("click"):
            yield [click.journalled(self.clock()) for user in users for click in await self.backend.clicks(user)]

    async def is_filled(self) -> bool:
        """Whether it has been loaded or restored since it was last empty."""
        return (await self.backend.read("state", [_FILLED]))[0] is not None

    async def mark_filled(self) -> None:
        await self.update("state", {_FILLED: lambda old: (Swap(_FILLED, ITEMS, old, b"1"), old is None)})

    async def _delete_aliases(self, delete: Write) -> None:
        """The anonymous ids that were joined to the user's go first, so that a retry still finds them."""
        (stored,) = await self.backend.read("alias", [delete.key])
        if aliases := msgspec.json.decode(stored or b"[]"):
            await self.update(
                "user", {key: partial(self._merge, "user", [delete._replace(key=key)]) for key in aliases}
            )
            await self.update("alias", {delete.key: lambda old: (Swap(delete.key, ITEMS, old, b"[]", life=1), 1)})

    async def deleted_users(self, users: list[str]) -> dict[str | None, int]:
        stored = zip(users, await self.backend.read("user", users), strict=True)
        return {user: at for user, raw in stored if raw and (at := decode(raw).deleted_at) is not None}

    def _merge(self, kind: Kind, writes: list[Write], old: bytes | None) -> tuple[Swap | None, int]:
        record, applied, key = decode(old) if old else Record(), 0, writes[0].key
        for write in writes:
            if (result := apply(record, write)) is not None:
                record, applied = result, applied + 1
        if (new := encode(record)) == old and not record.deleted:  # a repeated load leaves the workers' caches warm
            return None, applied
        lines, life = encode_line(_entry(kind, key, self.clock(), as_json(record))), TOMBSTONE_LIFE * record.deleted
        if kind == "item":
            return Swap(key, ITEMS, old, new, lines, life), applied
        return Swap(key, stream_of(key), old, new, lines, life, key, forget=record.deleted), applied


def _entry(kind: Kind, key: str, at: int, data: str | None) -> Entry:
    return Entry(kind, at, key, data=data) if kind == "user" else Entry(kind, at, items=[key], data=data)


def _feed(space: Space, keys: list[str]) -> bytes:
    return encode_lines([Change(keys)]) if space == "item" else b""
