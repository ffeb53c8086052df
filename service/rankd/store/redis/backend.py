"""The feature store's backend on Redis. Reads are plain commands, and writes are the Lua scripts of scripts.py."""

import re
import secrets
from collections import ChainMap, defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched, chain
from typing import Any, Literal

from rankd.clock import HOUR, system_clock
from rankd.errors import StoreUnavailable
from rankd.features.schema import IMPRESSION
from rankd.store.backend import (
    Backend,
    BackendHealth,
    CompareAndSwap,
    KeySpace,
    StoredUser,
    StreamChunk,
    check_format,
    drop_overflow,
    gather_all,
)
from rankd.store.deletions import is_deletion_mark
from rankd.store.history import HISTORY_TTL, HistoryEntry
from rankd.store.journal import FEED, ITEMS, stream_bytes, stream_of
from rankd.store.redis import scripts
from rankd.store.redis.layout import (
    META_KEY,
    STREAM_KEYS,
    encode_type,
    end_keys,
    hash_tag,
    history_key,
    types_key,
    value_key,
    value_keys,
)
from rankd.store.redis.node import Command, ErrorReply
from rankd.store.redis.topology import RedisTopology

# Redis runs one script at a time, so rankings wait for a long one. Lua's `unpack` also fails near 8,000 values.
_WRITES_PER_SCRIPT = 3000  # values and history entries together
_TYPES_PER_CALL = 200
_NEARLY_FULL = 0.9  # as a share of maxmemory
_FEED_BYTES_WHEN_FULL = 64_000


class RedisBackend(Backend):
    """A `Backend` on one Redis server or on a cluster.

    Each compare-and-swap is atomic, and so is each history entry together with its journal line. A batch as a whole is
    not: a large one takes several scripts, and on a cluster so does one that spans several hash tags.
    """

    def __init__(self, url: str, journal_mb: float, ranking_timeout: float) -> None:
        """`ranking_timeout` is the number of seconds for which a ranking waits for Redis."""
        self._nodes = RedisTopology(url, ranking_timeout)
        self._max_bytes = {stream: stream_bytes(stream, journal_mb) for stream in STREAM_KEYS}

    async def close(self) -> None:
        await self._nodes.close()

    async def _eval(self, tag: str, script: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        return (await self._nodes.call(tag, ("EVAL", script, len(keys), *keys, *arguments)))[0]

    async def health(self) -> BackendHealth:
        """Report the first refusal of any node, and the memory use of the fullest one."""
        nodes = await gather_all([self._node_health(tag) for tag in await self._nodes.one_tag_per_node()])
        fills = [node.memory_fill for node in nodes if node.memory_fill is not None]
        return BackendHealth(next((node.refusal for node in nodes if node.refusal), None), max(fills, default=None))

    async def _node_health(self, tag: str) -> BackendHealth:
        refusal = None
        try:
            await self._eval(tag, scripts.PROBE, [STREAM_KEYS[tag]], [])
        except ErrorReply as error:
            # This raises if the node refuses reads too, and the store then counts as unavailable.
            await self._nodes.call(tag, ("GET", *end_keys([tag])))
            refusal = str(error)
        try:
            (info,) = await self._nodes.call(tag, ("INFO", "memory"))
        except ErrorReply:  # an ACL may forbid INFO
            return BackendHealth(refusal)
        sizes = dict(re.findall(rb"^(used_memory|maxmemory):(\d+)", info, re.MULTILINE))
        limit = int(sizes.get(b"maxmemory", 0))
        return BackendHealth(refusal, int(sizes[b"used_memory"]) / limit if limit else None)

    async def read(self, space: KeySpace, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        names = value_keys(space, keys)
        if space != "user":
            return (await self._nodes.call(ITEMS, ("MGET", *names), quick=quick))[0] if keys else []
        found: list[bytes | None] = [None] * len(keys)

        async def read_group(tag: str, indices: list[int]) -> None:
            (values,) = await self._nodes.call(tag, ("MGET", *(names[k] for k in indices)))
            for k, value in zip(indices, values, strict=True):
                found[k] = value

        await self._nodes.run_grouped(list(map(stream_of, keys)), read_group)
        return found

    async def read_user(self, key: str, lengths: Mapping[str, int], timed: bool) -> StoredUser:
        tag = stream_of(key)
        user_types = types_key(key, tag)
        options = ("WITHSCORES",) if timed else ()
        commands: list[Command] = [("GET", value_key("user", key, tag))]
        for event_type, length in lengths.items():
            commands.append(("ZREVRANGE", history_key(user_types, encode_type(event_type)), 0, length - 1, *options))
        record, *replies = await self._nodes.call(tag, *commands, quick=True)
        if not timed:
            return StoredUser(record, replies, [])
        times = [list(map(int, map(float, reply[1::2]))) for reply in replies]
        return StoredUser(record, [reply[::2] for reply in replies], times)

    async def read_history(self, user: str) -> list[HistoryEntry]:
        tag = stream_of(user)
        user_types = types_key(user, tag)
        (encoded_types,) = await self._nodes.call(tag, ("SMEMBERS", user_types))
        found: list[HistoryEntry] = []
        for batch in batched(map(bytes.decode, encoded_types), _TYPES_PER_CALL, strict=False):
            commands = [("ZRANGE", history_key(user_types, encoded), 0, -1, "WITHSCORES") for encoded in batch]
            for encoded, reply in zip(batch, await self._nodes.call(tag, *commands), strict=True):
                event_type = bytes.fromhex(encoded).decode()
                found += (
                    HistoryEntry(user, int(float(at)), entry.decode(), event_type)
                    for entry, at in zip(reply[::2], reply[1::2], strict=True)
                )
        return found

    async def keys(self, space: KeySpace | Literal["click"]) -> AsyncIterator[list[str]]:
        options = "MATCH", value_key(space, "*", "*"), "COUNT", 2000
        for tag in await self._nodes.one_tag_per_node(verify=True):
            cursor = b""
            previous_page: set[bytes] = set()
            while cursor != b"0":
                ((cursor, page),) = await self._nodes.call(tag, ("SCAN", cursor or 0, *options))
                # If Redis shrinks its hash table between two calls, SCAN repeats the last few keys that it returned.
                names = [name.decode().split(":", 3) for name in page if name not in previous_page]
                previous_page = set(page)
                # The pattern also matches a key of another space, if that key's id looks like part of the pattern.
                yield [key for _, _, key_space, key in names if key_space == space]

    async def swap(
        self, space: KeySpace, swaps: Sequence[CompareAndSwap], feed: bytes = b""
    ) -> dict[str, bytes | None]:
        async def swap_group(tag: str, indices: list[int]) -> dict[str, bytes | None]:
            return await self._swap_group(tag, space, [batch[k] for k in indices], feed)

        pruned = [
            swap._replace(history_entries=drop_overflow(swap.history_entries))
            if len(swap.history_entries) > 1
            else swap
            for swap in swaps
        ]
        conflicts = []
        for batch in _script_batches(pruned):
            conflicts += await self._nodes.run_grouped([swap.stream for swap in batch], swap_group)
        return dict(ChainMap(*conflicts))

    async def _swap_group(
        self, tag: str, space: KeySpace, swaps: list[CompareAndSwap], feed: bytes
    ) -> dict[str, bytes | None]:
        """Apply swaps that one script can hold. Return the current value of each key whose comparison failed."""
        only_inserts = not any(swap.old or swap.ttl_ms or swap.history_entries or swap.forget for swap in swaps)
        if only_inserts and not _allowed_when_full(space, swaps) and await self._insert_new(tag, space, swaps, feed):
            return {}
        conflicts: dict[str, bytes | None] = {}
        while swaps:
            conflicts |= await self._run_swap_script(tag, space, swaps, feed)
            # A deletion can fail although the record is unchanged, if the user has just gained a history of a new
            # type. It is then tried again with the new list of types.
            swaps = [
                swap
                for swap in swaps
                if swap.forget and swap.key in conflicts and (conflicts[swap.key] or b"") == (swap.old or b"")
            ]
            for swap in swaps:
                del conflicts[swap.key]
        return conflicts

    async def _insert_new(self, tag: str, space: KeySpace, swaps: list[CompareAndSwap], feed: bytes) -> bool:
        """Insert all the values if none of their keys exists, and say whether it did. Bulk loads take this path."""
        first_stream = FEED if feed else tag
        lines = defaultdict(list)
        for swap in swaps:
            lines[swap.stream].append(swap.lines)
        keys = [STREAM_KEYS[first_stream], *[value_key(space, swap.key, swap.stream) for swap in swaps]]
        keys += [STREAM_KEYS[stream] for stream in lines] + end_keys([first_stream, *lines])
        arguments = [len(swaps), self._max_bytes[FEED], feed, *[swap.new for swap in swaps]]
        for stream, parts in lines.items():
            arguments += self._max_bytes[stream], b"".join(parts)
        return bool(await self._eval(tag, scripts.INSERT_NEW, keys, arguments))

    async def _run_swap_script(
        self, tag: str, space: KeySpace, swaps: list[CompareAndSwap], feed: bytes
    ) -> dict[str, bytes | None]:
        # Only items have lines for the feed, and they share its tag. Other writes fill its place with a key of theirs.
        first_stream = FEED if feed else tag
        keys = [STREAM_KEYS[first_stream]]
        arguments: list[Any] = [system_clock() % HOUR, self._max_bytes[FEED], feed]
        histories: set[str] = set()
        for swap in swaps:
            stream = swap.stream
            user_types = types_key(swap.user, stream)
            keys += value_key(space, swap.key, stream), STREAM_KEYS[stream], user_types
            arguments += swap.old or b"", swap.new, swap.ttl_ms, self._max_bytes[stream], swap.lines
            if swap.forget:
                encoded_types = await self._types_to_delete(space, swap)
                arguments += -1 - len(encoded_types), *encoded_types
                histories.update(history_key(user_types, encoded) for encoded in encoded_types)
                continue
            arguments.append(len(swap.history_entries))
            for entry in swap.history_entries:
                encoded = encode_type(entry.type)
                arguments += encoded, entry.timestamp, entry.entry
                histories.add(history_key(user_types, encoded))
        keys += *end_keys([first_stream, *[swap.stream for swap in swaps]]), *histories
        script = scripts.allow_oom(scripts.SWAP) if _allowed_when_full(space, swaps) else scripts.SWAP
        conflicts, to_renew = await self._eval(tag, script, keys, arguments)
        await self._renew_ttls(tag, to_renew)
        return {swaps[k].key: current for k, current in conflicts}

    async def _types_to_delete(self, space: KeySpace, swap: CompareAndSwap) -> list[str]:
        """List the encoded types of the histories that go with a deleted user.

        If the user has more than one script should remove, the surplus is removed here first.
        """
        tag = swap.stream
        user_types = types_key(swap.user, tag)
        (members,) = await self._nodes.call(tag, ("SMEMBERS", user_types))
        encoded_types = [member.decode() for member in members]
        for batch in batched(encoded_types[_TYPES_PER_CALL:], _TYPES_PER_CALL, strict=False):
            histories = [history_key(user_types, encoded) for encoded in batch]
            keys = [value_key(space, swap.key, tag), user_types, *histories]
            await self._eval(tag, scripts.DROP_HISTORIES, keys, [swap.old or b"", *batch])
        return encoded_types[:_TYPES_PER_CALL]

    async def _renew_ttls(self, tag: str, type_sets: list[bytes]) -> None:
        """Renew the TTL of all histories but the impressions for some users, who are given by their `types_key`.

        The scripts ask for this at a user's first entry in each hour. If it fails, a later hour makes up for it.
        """
        if not type_sets:
            return
        with suppress(StoreUnavailable):
            members = await self._nodes.call(tag, *(("SMEMBERS", user_types) for user_types in type_sets))
            histories = (
                history_key(user_types.decode(), encoded.decode())
                for user_types, encoded_types in zip(type_sets, members, strict=True)
                for encoded in encoded_types
                if encoded.decode() != encode_type(IMPRESSION)
            )
            for batch in batched(histories, _TYPES_PER_CALL, strict=False):
                await self._nodes.call(tag, *(("PEXPIRE", key, HISTORY_TTL) for key in batch))

    async def add_history_entries(self, clicks: Sequence[HistoryEntry], lines: Sequence[bytes]) -> int:
        added = 0
        for start in range(0, len(clicks), _WRITES_PER_SCRIPT):
            batch = slice(start, start + _WRITES_PER_SCRIPT)
            added += await self._add_batch(clicks[batch], lines[batch])
        return added

    async def _add_batch(self, clicks: Sequence[HistoryEntry], lines: Sequence[bytes]) -> int:
        # For each user and event type, this maps every distinct entry to its first index in `clicks`.
        by_history: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for k, (user, _, entry, event_type) in enumerate(clicks):
            by_history[user, event_type].setdefault(entry, k)
        histories = list(by_history)
        streams = [stream_of(user) for user, _ in histories]

        async def add_group(tag: str, indices: list[int]) -> int:
            keys: list[str] = []
            arguments: list[Any] = [system_clock() % HOUR]
            for index in indices:
                user, event_type = histories[index]
                stream, distinct = streams[index], by_history[user, event_type].values()
                user_types, encoded = types_key(user, stream), encode_type(event_type)
                keys += history_key(user_types, encoded), user_types, STREAM_KEYS[stream]
                arguments += encoded, self._max_bytes[stream], len(distinct)
                arguments += chain.from_iterable([(clicks[k].timestamp, clicks[k].entry) for k in distinct])
                arguments.append(b"".join([lines[k] for k in distinct]))
            keys += end_keys([streams[index] for index in indices])
            added, to_renew = await self._eval(tag, scripts.ADD_HISTORY_ENTRIES, keys, arguments)
            await self._renew_ttls(tag, to_renew)
            return int(added)

        return sum(await self._nodes.run_grouped(streams, add_group))

    async def remove_history_entries(self, clicks: Sequence[HistoryEntry]) -> None:
        by_tag: dict[str, list[Command]] = defaultdict(list)
        for user, _, entry, event_type in clicks:
            tag = stream_of(user)
            by_tag[tag].append(("ZREM", history_key(types_key(user, tag), encode_type(event_type)), entry))
        for tag, commands in by_tag.items():
            await self._nodes.call(tag, *commands)

    async def commit_counts(self, cursor: CompareAndSwap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        state_key = value_key("state", cursor.key, ITEMS)
        script_keys = [state_key, STREAM_KEYS[FEED], *value_keys("count", keys), *end_keys([FEED])]
        arguments = [cursor.old or b"", cursor.new, self._max_bytes[FEED], feed, states]
        return bool(await self._eval(ITEMS, scripts.COMMIT_COUNTS, script_keys, arguments))

    async def append(self, stream: str, lines: bytes) -> None:
        keys = [STREAM_KEYS[stream], *end_keys([stream])]
        await self._eval(hash_tag(stream), scripts.APPEND, keys, [self._max_bytes[stream], lines])

    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, StreamChunk]]:
        streams = list(offsets)
        chunks: dict[str, StreamChunk] = {}
        epochs: list[str] = []

        async def read_group(tag: str, indices: list[int]) -> None:
            # Index 0 stands for the meta key, and index k for streams[k - 1].
            with_meta = 0 in indices
            group = [streams[k - 1] for k in indices if k]
            keys = [STREAM_KEYS[stream] for stream in group] + end_keys(group) + ([META_KEY] if with_meta else [])
            arguments = [int(with_meta), size, *[offsets[stream] for stream in group]]
            store_format, epoch, *replies = await self._eval(tag, scripts.READ_STREAMS, keys, arguments)
            if epoch is None:  # the store is new, or it has been emptied
                await self._eval(ITEMS, scripts.BEGIN_EPOCH, [META_KEY], [secrets.token_hex(8)])
                store_format, epoch, *replies = await self._eval(tag, scripts.READ_STREAMS, keys, arguments)
            if epoch is None:
                raise StoreUnavailable(
                    f"Redis is not available: {META_KEY} has no epoch; check that nothing removes keys."
                )
            for stream, (reached, lines, end) in zip(group, replies, strict=True):
                chunks[stream] = StreamChunk(reached - len(lines), lines, end)
            if with_meta:
                check_format(store_format)
                epochs.append(epoch.decode())

        await self._nodes.run_grouped([ITEMS, *map(hash_tag, streams)], read_group)
        return epochs[0], chunks

    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        current_epoch, chunks = await self.chunks({FEED: 0}, 0)
        if current_epoch != epoch:
            return
        health = await self._node_health(ITEMS)
        if health.refusal or (health.memory_fill or 0) > _NEARLY_FULL:
            # The feed alone could keep a small Redis full. A worker that misses some of it only empties its caches.
            offsets = {FEED: max(0, chunks[FEED].end - _FEED_BYTES_WHEN_FULL), **offsets}
        for stream, offset in offsets.items():
            await self._eval(hash_tag(stream), scripts.TRIM, [STREAM_KEYS[stream], *end_keys([stream])], [offset])


def _allowed_when_full(space: KeySpace, swaps: Sequence[CompareAndSwap]) -> bool:
    """Say whether a Redis at its memory limit must still accept these swaps.

    It must accept the trainer's state, so that the journal can be drained, and every step of a deletion.
    """
    return space == "state" or all(is_deletion_mark(swap.key) or _only_removes_data(swap) for swap in swaps)


def _only_removes_data(swap: CompareAndSwap) -> bool:
    return swap.forget or (len(swap.new) < len(swap.old or b"") and not swap.lines and not swap.history_entries)


def _script_batches(swaps: Sequence[CompareAndSwap]) -> Iterator[Sequence[CompareAndSwap]]:
    """Split the swaps into batches that are small enough for one script each."""
    start = writes = 0
    for k, swap in enumerate(swaps):
        # A deletion counts as a tenth of the most histories that it can remove, since few users have that many.
        own_writes = 1 + len(swap.history_entries) + (_TYPES_PER_CALL // 10 if swap.forget else 0)
        writes += own_writes
        if writes > _WRITES_PER_SCRIPT and k > start:
            yield swaps[start:k]
            start, writes = k, own_writes
    yield swaps[start:]
