"""The store on Redis. A hash tag is a user's stream or "items", and keeps what one step changes on one node.

rankd:{<tag>}:<space>:<key>    a value
rankd:{<tag>}:click:<user>     the types of a user's histories: a set
rankd:{<tag>}:did:<type>:<user>   a history, with its type in hex: a sorted set scored by time
rankd:{<tag>}:journal          a stream; an entry's id is the place where its lines end, which `…:end` also holds
rankd:{items}:feed             the same for the feed
rankd:{items}:meta             format and epoch
"""

import re
import secrets
from collections import ChainMap, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched, chain
from typing import Any, Literal

from rankd.clock import HOUR, system_clock
from rankd.errors import StoreUnavailable
from rankd.store.backend import (
    Backend,
    BackendHealth,
    CompareAndSwap,
    Space,
    StreamChunk,
    check_format,
    together,
    worth_keeping,
)
from rankd.store.deletions import is_mark
from rankd.store.history import HISTORY_LIFE, HistoryEntry
from rankd.store.journal import FEED, ITEMS, STREAMS, stream_bytes, stream_of
from rankd.store.redis import scripts
from rankd.store.redis.node import Command, ErrorReply
from rankd.store.redis.topology import RedisTopology

_STREAM = {stream: f"rankd:{{{stream}}}:journal" for stream in STREAMS} | {FEED: "rankd:{items}:feed"}
_META = "rankd:{items}:meta"

# Redis runs one script at a time, so rankings wait for it. Lua's `unpack` also fails near 8,000 values.
_PER_SCRIPT = 3000  # values and clicks
_TYPES_PER_STEP = 200
_NEARLY_FULL, _FEED_WHEN_FULL = 0.9, 64_000  # the share of maxmemory, and the bytes of the feed that then stay


def _tag(stream: str) -> str:
    return ITEMS if stream == FEED else stream


def _key(space: str, key: str, tag: str | None = None) -> str:
    return f"rankd:{{{tag or stream_of(key)}}}:{space}:{key}"


def _hex(type: str) -> str:
    return type.encode().hex()  # so that no type and user can spell another's key


def _keys(space: Space, keys: Sequence[str]) -> list[str]:
    prefix = _key(space, "", ITEMS)
    return [_key(space, key) for key in keys] if space == "user" else [prefix + key for key in keys]


def _history(types: str, type: str) -> str:
    """A history's key, from the key of its user's set of types and its type in hex."""
    return types.replace(":click:", f":did:{type}:", 1)


def _ends(streams: Iterable[str]) -> list[str]:
    return [f"{_STREAM[stream]}:end" for stream in set(streams)]


def _is_urgent(space: Space, swaps: Sequence[CompareAndSwap]) -> bool:
    """Whether a full Redis must take them too: the trainer's state, and the steps of a deletion."""
    return space == "state" or all(is_mark(swap.key) or _only_removes(swap) for swap in swaps)


def _only_removes(swap: CompareAndSwap) -> bool:
    return swap.forget or (len(swap.new) < len(swap.old or b"") and not swap.lines and not swap.clicks)


def _parts(swaps: Sequence[CompareAndSwap]) -> Iterator[Sequence[CompareAndSwap]]:
    """Split the swaps so that no script has much to do."""
    start = load = 0
    for k, swap in enumerate(swaps):
        load += (own := 1 + len(swap.clicks) + swap.forget * _TYPES_PER_STEP // 10)
        if load > _PER_SCRIPT and k > start:
            yield swaps[start:k]
            start, load = k, own
    yield swaps[start:]


class RedisBackend(Backend):
    """Each swap, and each click with its line, is atomic. A large batch takes several steps, as do several tags."""

    def __init__(self, url: str, journal_mb: float, patience: float) -> None:
        self._nodes = RedisTopology(url, patience)
        self._limit = {stream: stream_bytes(stream, journal_mb) for stream in _STREAM}

    async def close(self) -> None:
        await self._nodes.close()

    async def health(self) -> BackendHealth:
        nodes = await together([self._health_at(tag) for tag in await self._nodes.each()])
        fills = [node.memory_fill for node in nodes if node.memory_fill is not None]
        return BackendHealth(next((node.refusal for node in nodes if node.refusal), None), max(fills, default=None))

    async def _health_at(self, tag: str) -> BackendHealth:
        refusal = None
        try:
            await self._script(tag, scripts.PROBE, [_STREAM[tag]], [])
        except ErrorReply as error:
            await self._nodes.call(tag, ("GET", f"{_STREAM[tag]}:end"))  # a store that refuses reads too is away
            refusal = str(error)
        try:
            (info,) = await self._nodes.call(tag, ("INFO", "memory"))
        except ErrorReply:
            return BackendHealth(refusal)
        sizes = dict(re.findall(rb"^(used_memory|maxmemory):(\d+)", info, re.MULTILINE))
        limit = int(sizes.get(b"maxmemory", 0))
        return BackendHealth(refusal, int(sizes[b"used_memory"]) / limit if limit else None)

    async def _script(self, tag: str, source: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        return (await self._nodes.call(tag, ("EVAL", source, len(keys), *keys, *arguments)))[0]

    async def read(self, space: Space, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        names, found = _keys(space, keys), list[bytes | None]([None] * len(keys))
        if space != "user":
            return (await self._nodes.call(ITEMS, ("MGET", *names), quick=quick))[0] if keys else found

        async def step(tag: str, indices: list[int]) -> None:
            (values,) = await self._nodes.call(tag, ("MGET", *(names[k] for k in indices)))
            for k, value in zip(indices, values, strict=True):
                found[k] = value

        await self._nodes.by_tag(list(map(stream_of, keys)), step)
        return found

    async def read_user(
        self, key: str, types: Sequence[str], length: int, timed: bool
    ) -> tuple[bytes | None, list[list[bytes]], list[int]]:
        tag = stream_of(key)
        commands: list[Command] = [("GET", _key("user", key, tag))]
        commands += [("ZREVRANGE", _key(f"did:{_hex(type)}", key, tag), 0, length - 1) for type in types]
        if timed := timed and bool(types):
            commands[1] += ("WITHSCORES",)
        raw, *found = await self._nodes.call(tag, *commands, quick=True)
        if timed:
            return raw, [found[0][::2], *found[1:]], [int(float(at)) for at in found[0][1::2]]
        return raw, found, []

    async def clicks(self, user: str) -> list[HistoryEntry]:
        (names,) = await self._nodes.call(tag := stream_of(user), ("SMEMBERS", types := _key("click", user)))
        found: list[HistoryEntry] = []
        for part in batched(map(bytes.decode, names), _TYPES_PER_STEP, strict=False):
            commands = [("ZRANGE", _history(types, type), 0, -1, "WITHSCORES") for type in part]
            found += (
                HistoryEntry(user, int(float(at)), entry.decode(), bytes.fromhex(type).decode())
                for type, flat in zip(part, await self._nodes.call(tag, *commands), strict=True)
                for entry, at in zip(flat[::2], flat[1::2], strict=True)
            )
        return found

    async def keys(self, space: Space | Literal["click"]) -> AsyncIterator[list[str]]:
        for tag in await self._nodes.each(survey=True):
            place, options = b"", ("MATCH", f"rankd:{{*}}:{space}:*", "COUNT", 2000)
            while place != b"0":
                ((place, found),) = await self._nodes.call(tag, ("SCAN", place or 0, *options))
                yield [parts[3] for key in found if (parts := key.decode().split(":", 3))[2] == space]

    async def swap(self, space: Space, swaps: Sequence[CompareAndSwap], feed: bytes = b"") -> dict[str, bytes | None]:
        async def step(tag: str, indices: list[int]) -> dict[str, bytes | None]:
            own = [part[k] for k in indices]
            plain = not (_is_urgent(space, own) or any(s.old or s.life or s.clicks or s.forget for s in own))
            if plain and await self._create(tag, space, own, feed):
                return {}
            lost: dict[str, bytes | None] = {}
            while own:
                lost |= await self._swap(tag, space, own, feed)
                # A deletion whose record is unchanged has met a new type of history, and is tried again.
                own = [s for s in own if s.forget and s.key in lost and (lost[s.key] or b"") == (s.old or b"")]
                for swap in own:
                    del lost[swap.key]
            return lost

        results = []
        for part in _parts([s._replace(clicks=worth_keeping(s.clicks)) if len(s.clicks) > 1 else s for s in swaps]):
            results += await self._nodes.by_tag([swap.stream for swap in part], step)
        return dict(ChainMap(*results))

    async def _swap(self, tag: str, space: Space, swaps: list[CompareAndSwap], feed: bytes) -> dict[str, bytes | None]:
        first = FEED if feed else tag  # only items have lines for the feed, and they share its tag
        keys, histories = [_STREAM[first]], set[str]()
        arguments: list[Any] = [system_clock() % HOUR, self._limit[FEED], feed]
        for swap in swaps:
            key, stream, old, new, lines, life, user, clicks, forget = swap
            keys += _key(space, key, stream), _STREAM[stream], (types := _key("click", user, stream))
            arguments += old or b"", new, life, self._limit[stream], lines
            if forget:
                names = await self._types_to_forget(space, swap)
                arguments += -1 - len(names), *names
                histories.update(_history(types, name) for name in names)
                continue
            arguments.append(len(clicks))
            for click in clicks:
                arguments += (name := _hex(click.type)), click.timestamp, click.entry
                histories.add(_history(types, name))
        keys += *_ends([first, *[swap.stream for swap in swaps]]), *histories
        needed = _is_urgent(space, swaps)
        lost, due = await self._script(
            tag, scripts.even_if_full(scripts.SWAP) if needed else scripts.SWAP, keys, arguments
        )
        await self._renew(tag, due)
        return {swaps[k].key: found for k, found in lost}

    async def _types_to_forget(self, space: Space, swap: CompareAndSwap) -> list[str]:
        """The types of the user's histories. If they are too many for one script, the others are removed first."""
        (found,) = await self._nodes.call(swap.stream, ("SMEMBERS", types := _key("click", swap.user, swap.stream)))
        names = [name.decode() for name in found]
        for part in batched(names[_TYPES_PER_STEP:], _TYPES_PER_STEP, strict=False):
            keys = [_key(space, swap.key, swap.stream), types, *(_history(types, name) for name in part)]
            await self._script(swap.stream, scripts.DROP_HISTORIES, keys, [swap.old or b"", *part])
        return names[:_TYPES_PER_STEP]

    async def _renew(self, tag: str, due: list[bytes]) -> None:
        """A user's first entry in an hour renews the TTL of all their histories. If this fails, a later hour's does."""
        if due:
            with suppress(StoreUnavailable):
                found = zip(due, await self._nodes.call(tag, *(("SMEMBERS", types) for types in due)), strict=True)
                keys = (_history(types.decode(), name.decode()) for types, names in found for name in names)
                for part in batched(keys, _TYPES_PER_STEP, strict=False):
                    await self._nodes.call(tag, *(("PEXPIRE", key, HISTORY_LIFE) for key in part))

    async def _create(self, tag: str, space: Space, swaps: list[CompareAndSwap], feed: bytes) -> bool:
        first, lines = FEED if feed else tag, defaultdict(list)
        for swap in swaps:
            lines[swap.stream].append(swap.lines)
        keys = [_STREAM[first], *[_key(space, swap.key, swap.stream) for swap in swaps]]
        keys += *map(_STREAM.__getitem__, lines), *_ends([first, *lines])
        arguments = [len(swaps), self._limit[FEED], feed, *[swap.new for swap in swaps]]
        for stream, parts in lines.items():
            arguments += self._limit[stream], b"".join(parts)
        return bool(await self._script(tag, scripts.CREATE, keys, arguments))

    async def add_clicks(self, clicks: Sequence[HistoryEntry], lines: Sequence[bytes]) -> int:
        added = 0
        for start in range(0, len(clicks), _PER_SCRIPT):
            added += await self._add_clicks(clicks[start : start + _PER_SCRIPT], lines[start : start + _PER_SCRIPT])
        return added

    async def _add_clicks(self, clicks: Sequence[HistoryEntry], lines: Sequence[bytes]) -> int:
        runs: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)  # the index of each distinct entry
        for k, (user, _, entry, type) in enumerate(clicks):
            runs[user, type].setdefault(entry, k)
        owners, streams = list(runs), [stream_of(user) for user, _ in runs]

        async def step(tag: str, indices: list[int]) -> int:
            keys: list[str] = []
            arguments: list[Any] = [system_clock() % HOUR]
            for (user, type), stream in ((owners[k], streams[k]) for k in indices):
                types, name = _key("click", user, stream), _hex(type)
                keys += _history(types, name), types, _STREAM[stream]
                arguments += name, self._limit[stream], len(run := runs[user, type].values())
                arguments += chain.from_iterable([clicks[k][1:3] for k in run])
                arguments.append(b"".join([lines[k] for k in run]))
            keys += _ends([streams[k] for k in indices])
            added, due = await self._script(tag, scripts.ADD_CLICKS, keys, arguments)
            await self._renew(tag, due)
            return int(added)

        return sum(await self._nodes.by_tag(streams, step))

    async def remove_clicks(self, clicks: Sequence[HistoryEntry]) -> None:
        commands: dict[str, list[Command]] = defaultdict(list)
        for user, _, entry, type in clicks:
            commands[stream_of(user)].append(("ZREM", _key(f"did:{_hex(type)}", user), entry))
        for tag, own in commands.items():
            await self._nodes.call(tag, *own)

    async def commit_counts(self, cursor: CompareAndSwap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        every = [_key("state", cursor.key, ITEMS), _STREAM[FEED], *_keys("count", keys), *_ends([FEED])]
        arguments = [cursor.old or b"", cursor.new, self._limit[FEED], feed, states]
        return bool(await self._script(ITEMS, scripts.COMMIT_COUNTS, every, arguments))

    async def append(self, stream: str, lines: bytes) -> None:
        keys = [_STREAM[stream], *_ends([stream])]
        await self._script(_tag(stream), scripts.APPEND, keys, [self._limit[stream], lines])

    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, StreamChunk]]:
        streams, chunks, epochs = list(offsets), {}, []

        async def step(tag: str, indices: list[int]) -> None:
            own, with_meta = [streams[k - 1] for k in indices if k], int(0 in indices)
            keys = [*map(_STREAM.__getitem__, own), *_ends(own), *[_META] * with_meta]
            arguments = [with_meta, size, *map(offsets.__getitem__, own)]
            found, epoch, *parts = await self._script(tag, scripts.CHUNKS, keys, arguments)
            if epoch is None:
                await self._script(ITEMS, scripts.BEGIN_EPOCH, [_META], [secrets.token_hex(8)])
                found, epoch, *parts = await self._script(tag, scripts.CHUNKS, keys, arguments)
            if epoch is None:
                raise StoreUnavailable(
                    f"Redis is not available: {_META} has no epoch; check that nothing removes keys."
                )
            for stream, (reached, lines, end) in zip(own, parts, strict=True):
                chunks[stream] = StreamChunk(reached - len(lines), lines, end)
            if with_meta:
                check_format(found)
                epochs.append(epoch.decode())

        await self._nodes.by_tag([ITEMS, *map(_tag, streams)], step)
        return epochs[0], chunks

    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        found, chunks = await self.chunks({FEED: 0}, 0)
        if found != epoch:
            return
        health = await self._health_at(ITEMS)
        if health.refusal or (health.memory_fill or 0) > _NEARLY_FULL:
            # The feed alone could keep a small Redis full. A worker that misses some of it only empties its caches.
            offsets = {FEED: max(0, chunks[FEED].end - _FEED_WHEN_FULL), **offsets}
        for stream, offset in offsets.items():
            await self._script(_tag(stream), scripts.TRIM, [_STREAM[stream], *_ends([stream])], [offset])
