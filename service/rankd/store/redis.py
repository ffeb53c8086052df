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
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from itertools import chain
from typing import Any, Literal

from rankd.features import counters
from rankd.features.schema import MAX_HISTORY
from rankd.store.backend import FORMAT, Backend, Chunk, Health, Space, Swap, check_format, together
from rankd.store.history import HISTORY_LIFE, Click
from rankd.store.journal import FEED, ITEMS, STREAMS, stream_bytes, stream_of
from rankd.store.node import Command, Refused
from rankd.store.nodes import Nodes

_STREAM = {stream: f"rankd:{{{stream}}}:journal" for stream in STREAMS} | {FEED: "rankd:{items}:feed"}
_META = "rankd:{items}:meta"

# What every writing script starts with. The shebang makes a full Redis refuse it whole, never halfway.
_WRITING = f"""#!lua
local pending, limits, grown = {{}}, {{}}, {{}}
local function note(stream, limit, lines)
  if lines == '' then return end
  pending[stream], limits[stream] = pending[stream] or {{}}, limit
  table.insert(pending[stream], lines)
end
local function history(types, type) return (string.gsub(types, ':click:', ':did:' .. type .. ':', 1)) end
local function click(key, types, type, time, entry)
  local added = redis.call('ZADD', key, 'NX', time, entry) == 1
  if added then grown[key] = grown[key] or {{types, type}} end
  return added
end
local function finish(result)
  for key, of in pairs(grown) do
    redis.call('ZREMRANGEBYRANK', key, 0, -{MAX_HISTORY + 1})
    redis.call('SADD', of[1], of[2])
    for _, other in ipairs(redis.call('SMEMBERS', of[1])) do
      redis.call('PEXPIRE', history(of[1], other), '{HISTORY_LIFE}')
    end
    redis.call('PEXPIRE', of[1], '{HISTORY_LIFE}')
  end
  for stream, parts in pairs(pending) do
    local lines = table.concat(parts)
    local last = redis.call('INCRBY', stream .. ':end', #lines)
    if last == #lines then redis.call('DEL', stream) end
    local oldest = string.format('%d', math.max(0, last - limits[stream]))
    redis.call('XADD', stream, 'MINID', oldest, string.format('%d-0', last), 'lines', lines)
  end
  return result
end
"""

# KEYS: the feed, then each swap's value, stream and history.
# ARGV: the feed's limit and lines, then each swap's old, new, life, limit, lines, clicks (-1 forgets) and those clicks.
_SWAP = f"""{_WRITING}
local lost, a = {{}}, 3
for k = 2, #KEYS, 3 do
  local found, clicks = redis.call('GET', KEYS[k]), tonumber(ARGV[a + 5])
  if (found or '') ~= ARGV[a] then
    table.insert(lost, {{(k - 2) / 3, found}})
  else
    if ARGV[a + 2] == '0' then redis.call('SET', KEYS[k], ARGV[a + 1])
    else redis.call('SET', KEYS[k], ARGV[a + 1], 'PX', ARGV[a + 2]) end
    note(KEYS[k + 1], ARGV[a + 3], ARGV[a + 4])
    if clicks < 0 then
      for _, type in ipairs(redis.call('SMEMBERS', KEYS[k + 2])) do redis.call('DEL', history(KEYS[k + 2], type)) end
      redis.call('DEL', KEYS[k + 2])
    end
    for c = a + 6, a + 3 + 3 * clicks, 3 do
      click(history(KEYS[k + 2], ARGV[c]), KEYS[k + 2], ARGV[c], ARGV[c + 1], ARGV[c + 2])
    end
  end
  a = a + 6 + 3 * math.max(0, clicks)
end
if #lost < (#KEYS - 1) / 3 then note(KEYS[1], ARGV[1], ARGV[2]) end
return finish(lost)
"""

# Records that are all new, in far fewer commands; or else nothing.
# KEYS: the feed, the values, the streams. ARGV: the feed's limit and lines, the values, each stream's limit and lines.
_CREATE = f"""{_WRITING}
local count, values = 2 * #KEYS - #ARGV, {{}}
for k = 1, count do values[2 * k - 1], values[2 * k] = KEYS[k + 1], ARGV[k + 2] end
if redis.call('MSETNX', unpack(values)) == 0 then return 0 end
for k = count + 2, #KEYS do note(KEYS[k], ARGV[2 * k - count - 1], ARGV[2 * k - count]) end
note(KEYS[1], ARGV[1], ARGV[2])
return finish(1)
"""

# KEYS: each run's history and stream. ARGV: each run's type, limit and length, its times and entries, and its lines.
_ADD_CLICKS = f"""{_WRITING}
local added, a = 0, 1
for k = 1, #KEYS, 2 do
  local key, last = history(KEYS[k], ARGV[a]), a + 2 + 2 * ARGV[a + 2]
  if redis.call('EXISTS', key) == 0 then  -- all are new, and one command is far quicker
    added = added + redis.call('ZADD', key, 'NX', unpack(ARGV, a + 3, last))
    grown[key] = {{KEYS[k], ARGV[a]}}
    note(KEYS[k + 1], ARGV[a + 1], ARGV[last + 1])
  else
    local lines = string.gmatch(ARGV[last + 1], '[^\\n]*\\n')
    for c = a + 3, last, 2 do
      local line = lines()
      if click(key, KEYS[k], ARGV[a], ARGV[c], ARGV[c + 1]) then
        added = added + 1
        note(KEYS[k + 1], ARGV[a + 1], line)
      end
    end
  end
  a = last + 2
end
return finish(added)
"""

# KEYS: the state, the feed, the counters. ARGV: the state's old and new, the feed's limit and lines, all the counts.
_COMMIT_COUNTS = f"""{_WRITING}
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
local size = {counters.EMPTY.nbytes}
for k = 3, #KEYS do
  redis.call('SET', KEYS[k], string.sub(ARGV[5], (k - 3) * size + 1, (k - 2) * size), 'PX', '{counters.LIFE}')
end
note(KEYS[2], ARGV[3], ARGV[4])
return finish(1)
"""

_APPEND = f"{_WRITING} note(KEYS[1], ARGV[1], ARGV[2]) return finish(1)"

# KEYS: meta, then the streams. ARGV: an epoch to use if there is none ("" to skip meta), the size, then the offsets.
_CHUNKS = f"""
local reply = {{'', ''}}
if ARGV[1] ~= '' then
  if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'format', {FORMAT}) end
  reply = redis.call('HMGET', KEYS[1], 'format', 'epoch')
end
for k = 2, #KEYS do
  local last, from, parts = tonumber(redis.call('GET', KEYS[k] .. ':end') or 0), ARGV[k + 1] + 1, {{}}
  local reached = last
  if from <= last and ARGV[2] ~= '0' then
    local entries = redis.call('XRANGE', KEYS[k], string.format('%d', from), string.format('%d', from + ARGV[2]))
    if #entries == 0 then entries = redis.call('XRANGE', KEYS[k], string.format('%d', from), '+', 'COUNT', 1) end
    for e, entry in ipairs(entries) do parts[e], reached = entry[2][2], tonumber(string.sub(entry[1], 1, -3)) end
  end
  table.insert(reply, {{reached, table.concat(parts), last}})
end
return reply
"""

# A stream that is shorter than the place has just been emptied, and what it holds is new.
_TRIM = """
if tonumber(redis.call('GET', KEYS[1] .. ':end') or 0) >= tonumber(ARGV[1]) then
  redis.call('XTRIM', KEYS[1], 'MINID', string.format('%d', ARGV[1] + 1))
end
"""

# Redis refuses this script whenever it would refuse a write, though the script writes nothing.
_PROBE = """#!lua
if redis.acl_check_cmd('SET', KEYS[1], '') then return 1 end
return redis.error_reply('NOPERM The user may not write.')
"""


def _tag(stream: str) -> str:
    return ITEMS if stream == FEED else stream


def _key(space: str, key: str, tag: str | None = None) -> str:
    return f"rankd:{{{tag or stream_of(key)}}}:{space}:{key}"


def _hex(type: str) -> str:
    return type.encode().hex()  # so that no type and user can spell another's key


def _keys(space: Space, keys: Sequence[str]) -> list[str]:
    prefix = _key(space, "", ITEMS)
    return [_key(space, key) for key in keys] if space == "user" else [prefix + key for key in keys]


class RedisBackend(Backend):
    """On one server each method is one atomic step. On a cluster it is one for each tag."""

    def __init__(self, url: str, journal_mb: float, patience: float) -> None:
        self._nodes = Nodes(url, patience)
        self._limit = {stream: stream_bytes(stream, journal_mb) for stream in _STREAM}

    async def close(self) -> None:
        await self._nodes.close()

    async def health(self) -> Health:
        nodes = await together([self._health_at(tag) for tag in await self._nodes.each()])
        fills = [node.memory_fill for node in nodes if node.memory_fill is not None]
        return Health(next((node.refusal for node in nodes if node.refusal), None), max(fills, default=None))

    async def _health_at(self, tag: str) -> Health:
        refusal = None
        try:
            await self._script(tag, _PROBE, [_STREAM[tag]], [])
        except Refused as error:
            await self._nodes.call(tag, ("GET", f"{_STREAM[tag]}:end"))  # a store that refuses reads too is away
            refusal = str(error)
        try:
            (info,) = await self._nodes.call(tag, ("INFO", "memory"))
        except Refused:
            return Health(refusal)
        sizes = dict(re.findall(rb"^(used_memory|maxmemory):(\d+)", info, re.MULTILINE))
        limit = int(sizes.get(b"maxmemory", 0))
        return Health(refusal, int(sizes[b"used_memory"]) / limit if limit else None)

    async def _script(self, tag: str, source: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        return (await self._nodes.call(tag, ("EVAL", source, len(keys), *keys, *arguments)))[0]

    async def _by_tag[T](self, tags: Sequence[str], step: Callable[[str, list[int]], Awaitable[T]]) -> list[T]:
        """A step for each group of indices."""
        return await together([step(tag, indices) for tag, indices in (await self._nodes.groups(tags)).items()])

    async def read(self, space: Space, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        names, found = _keys(space, keys), list[bytes | None]([None] * len(keys))
        if space != "user":
            return (await self._nodes.call(ITEMS, ("MGET", *names), quick=quick))[0] if keys else found

        async def step(tag: str, indices: list[int]) -> None:
            (values,) = await self._nodes.call(tag, ("MGET", *(names[k] for k in indices)))
            for k, value in zip(indices, values, strict=True):
                found[k] = value

        await self._by_tag(list(map(stream_of, keys)), step)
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

    async def clicks(self, user: str) -> list[Click]:
        (names,) = await self._nodes.call(tag := stream_of(user), ("SMEMBERS", _key("click", user)))
        types = [name.decode() for name in names]
        commands = [("ZRANGE", _key(f"did:{type}", user), 0, -1, "WITHSCORES") for type in types]
        return [
            Click(user, int(float(at)), entry.decode(), bytes.fromhex(type).decode())
            for type, flat in zip(types, await self._nodes.call(tag, *commands) if types else [], strict=True)
            for entry, at in zip(flat[::2], flat[1::2], strict=True)
        ]

    async def keys(self, space: Space | Literal["click"]) -> AsyncIterator[list[str]]:
        for tag in await self._nodes.each():
            place, options = b"", ("MATCH", f"rankd:{{*}}:{space}:*", "COUNT", 2000)
            while place != b"0":
                ((place, found),) = await self._nodes.call(tag, ("SCAN", place or 0, *options))
                yield [parts[3] for key in found if (parts := key.decode().split(":", 3))[2] == space]

    async def swap(self, space: Space, swaps: Sequence[Swap], feed: bytes = b"") -> dict[str, bytes | None]:
        async def step(tag: str, indices: list[int]) -> dict[str, bytes | None]:
            keys = [_STREAM[FEED if feed else tag]]  # only items have lines for the feed, and they share its tag
            arguments: list[Any] = [self._limit[FEED], feed]
            own = [swaps[k] for k in indices]
            if not any(s.old or s.life or s.clicks for s in own) and await self._create(
                tag, space, own, keys, arguments
            ):
                return {}
            for key, stream, old, new, lines, life, user, clicks, forget in own:
                keys += _key(space, key, stream), _STREAM[stream], _key("click", user, stream)
                arguments += old or b"", new, life, self._limit[stream], lines, -1 if forget else len(clicks)
                for click in clicks:
                    arguments += _hex(click.type), click.timestamp, click.entry
            return {own[k].key: found for k, found in await self._script(tag, _SWAP, keys, arguments)}

        return dict(ChainMap(*await self._by_tag([swap.stream for swap in swaps], step)))

    async def _create(self, tag: str, space: Space, swaps: list[Swap], keys: list[str], arguments: list[Any]) -> bool:
        lines = defaultdict(list)
        for swap in swaps:
            lines[swap.stream].append(swap.lines)
        keys = [*keys, *[_key(space, swap.key, swap.stream) for swap in swaps], *map(_STREAM.__getitem__, lines)]
        arguments = [*arguments, *[swap.new for swap in swaps]]
        for stream, parts in lines.items():
            arguments += self._limit[stream], b"".join(parts)
        return bool(await self._script(tag, _CREATE, keys, arguments))

    async def add_clicks(self, clicks: Sequence[Click], lines: Sequence[bytes]) -> int:
        runs: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)  # the index of each distinct entry
        for k, (user, _, entry, type) in enumerate(clicks):
            runs[user, type].setdefault(entry, k)
        owners, streams = list(runs), [stream_of(user) for user, _ in runs]

        async def step(tag: str, indices: list[int]) -> int:
            keys: list[str] = []
            arguments: list[Any] = []
            for (user, type), stream in ((owners[k], streams[k]) for k in indices):
                keys += _key("click", user, stream), _STREAM[stream]
                arguments += _hex(type), self._limit[stream], len(run := runs[user, type].values())
                arguments += chain.from_iterable([clicks[k][1:3] for k in run])
                arguments.append(b"".join([lines[k] for k in run]))
            return int(await self._script(tag, _ADD_CLICKS, keys, arguments))

        return sum(await self._by_tag(streams, step))

    async def commit_counts(self, cursor: Swap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        every = [_key("state", cursor.key, ITEMS), _STREAM[FEED], *_keys("count", keys)]
        arguments = [cursor.old or b"", cursor.new, self._limit[FEED], feed, states]
        return bool(await self._script(ITEMS, _COMMIT_COUNTS, every, arguments))

    async def append(self, stream: str, lines: bytes) -> None:
        await self._script(_tag(stream), _APPEND, [_STREAM[stream]], [self._limit[stream], lines])

    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, Chunk]]:
        streams, chunks, epochs = list(offsets), {}, []

        async def step(tag: str, indices: list[int]) -> None:
            own = [streams[k - 1] for k in indices if k]
            keys, epoch = [_META if 0 in indices else _STREAM[tag]], secrets.token_hex(8) * (0 in indices)
            arguments = [epoch, size, *map(offsets.__getitem__, own)]
            found, epoch, *parts = await self._script(tag, _CHUNKS, [*keys, *map(_STREAM.__getitem__, own)], arguments)
            for stream, (reached, lines, end) in zip(own, parts, strict=True):
                chunks[stream] = Chunk(reached - len(lines), lines, end)
            if 0 in indices:
                check_format(found)
                epochs.append(epoch.decode())

        await self._by_tag([ITEMS, *map(_tag, streams)], step)
        return epochs[0], chunks

    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        if (await self.chunks({}, 0))[0] == epoch:
            for stream, offset in offsets.items():
                await self._script(_tag(stream), _TRIM, [_STREAM[stream]], [offset])
