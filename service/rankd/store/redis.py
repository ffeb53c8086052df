"""The store on Redis. A hash tag is a user's stream or "items", and keeps what one step changes on one node.

rankd:{<tag>}:<space>:<key>    a value
rankd:{<tag>}:click:<user>     the types of a user's histories: a set
rankd:{<tag>}:did:<type>:<user>   a history, with its type in hex: a sorted set scored by time
rankd:{<tag>}:journal          a stream; an entry's id is the place where its lines end, which `…:end` also holds
rankd:{items}:feed             the same for the feed
rankd:{items}:meta             format and epoch
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal

from hiredis import pack_command
from redis.asyncio import BlockingConnectionPool
from redis.exceptions import RedisError

from rankd.errors import RankdError, StoreUnavailable
from rankd.features import counters
from rankd.features.schema import MAX_HISTORY
from rankd.store.backend import FORMAT, Backend, Chunk, Space, Swap, check_format
from rankd.store.history import HISTORY_LIFE, Click
from rankd.store.journal import FEED, ITEMS, STREAMS, stream_bytes, stream_of

Command = tuple[Any, ...]

_STREAM = {stream: f"rankd:{{{stream}}}:journal" for stream in STREAMS} | {FEED: "rankd:{items}:feed"}
_META = "rankd:{items}:meta"
_TIMEOUT = 2.0

# What every writing script starts with. The shebang makes a full Redis refuse it whole, never halfway.
_WRITING = f"""#!lua
local pending, limits = {{}}, {{}}
local function note(stream, limit, lines)
  if lines == '' then return end
  pending[stream], limits[stream] = pending[stream] or {{}}, limit
  table.insert(pending[stream], lines)
end
local function finish(result)
  for stream, parts in pairs(pending) do
    local lines = table.concat(parts)
    local last = redis.call('INCRBY', stream .. ':end', #lines)
    if last == #lines then redis.call('DEL', stream) end
    local oldest = string.format('%d', math.max(0, last - limits[stream]))
    redis.call('XADD', stream, 'MINID', oldest, string.format('%d-0', last), 'lines', lines)
  end
  return result
end
local function history(types, type) return (string.gsub(types, ':click:', ':did:' .. type .. ':', 1)) end
local function click(types, type, time, entry)
  local key = history(types, type)
  local added = redis.call('ZADD', key, 'NX', time, entry) == 1
  if added then
    redis.call('ZREMRANGEBYRANK', key, 0, -{MAX_HISTORY + 1})
    redis.call('SADD', types, type)
    for _, other in ipairs(redis.call('SMEMBERS', types)) do
      redis.call('PEXPIRE', history(types, other), '{HISTORY_LIFE}')
    end
    redis.call('PEXPIRE', types, '{HISTORY_LIFE}')
  end
  return added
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
    for c = a + 6, a + 3 + 3 * clicks, 3 do click(KEYS[k + 2], ARGV[c], ARGV[c + 1], ARGV[c + 2]) end
  end
  a = a + 6 + 3 * math.max(0, clicks)
end
note(KEYS[1], ARGV[1], ARGV[2])
return finish(lost)
"""

# KEYS: each click's history and stream. ARGV: each click's type, time, entry, limit and line.
_ADD_CLICKS = f"""{_WRITING}
local added = 0
for k = 1, #KEYS, 2 do
  local a = (k - 1) / 2 * 5
  if click(KEYS[k], ARGV[a + 1], ARGV[a + 2], ARGV[a + 3]) then
    added = added + 1
    note(KEYS[k + 1], ARGV[a + 4], ARGV[a + 5])
  end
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

# KEYS: meta, then the streams. ARGV: an epoch to use if there is none, the size, then the offsets.
_CHUNKS = f"""
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'format', {FORMAT}) end
local reply = redis.call('HMGET', KEYS[1], 'format', 'epoch')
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

_TRIM = """
if redis.call('HGET', KEYS[1], 'epoch') ~= ARGV[1] then return end
for k = 2, #KEYS do redis.call('XTRIM', KEYS[k], 'MINID', ARGV[k]) end
"""


def _key(space: str, key: str, tag: str | None = None) -> str:
    return f"rankd:{{{tag or stream_of(key)}}}:{space}:{key}"


def _hex(type: str) -> str:
    return type.encode().hex()  # so that no type and user can spell another's key


def _keys(space: Space, keys: Sequence[str]) -> list[str]:
    prefix = _key(space, "", ITEMS)
    return [_key(space, key) for key in keys] if space == "user" else [prefix + key for key in keys]


class RedisBackend(Backend):
    def __init__(self, url: str, journal_mb: float) -> None:
        try:
            self._pool = BlockingConnectionPool.from_url(
                url, protocol=2, timeout=_TIMEOUT, socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT
            )
            self._pool.make_connection()  # it does not connect, but it checks the URL's options
        except (ValueError, TypeError):
            raise RankdError("RANKD_STORE is not a valid Redis URL; expected redis://host:port/db.") from None
        self._limit = {stream: stream_bytes(stream, journal_mb) for stream in _STREAM}
        self._waiting: list[tuple[list[Command], asyncio.Future[list[Any]]]] = []
        self._flights: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._flights)
        await self._pool.disconnect()

    async def _call(self, *commands: Command) -> list[Any]:
        """Send the commands in one round trip."""
        try:
            connection = await self._pool.get_connection()
            try:
                await connection.send_packed_command(b"".join(map(pack_command, commands)))
                return [await connection.read_response() for _ in commands]
            except BaseException:
                await connection.disconnect()  # or its next user would read the replies that are left
                raise
            finally:
                await self._pool.release(connection)
        except (RedisError, OSError) as error:
            raise StoreUnavailable(f"Redis is not available: {error}") from None

    def _call_together(self, commands: list[Command]) -> asyncio.Future[list[Any]]:
        """Requests that arrive in one turn of the event loop share a round trip, which costs more than its commands."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            self._flights.add(flight := loop.create_task(self._fly()))
            flight.add_done_callback(self._flights.discard)
        self._waiting.append((commands, future := loop.create_future()))
        return future

    async def _fly(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            replies = iter(await self._call(*(command for commands, _ in waiting for command in commands)))
        except Exception as error:
            for _, future in waiting:
                if not future.done():
                    future.set_exception(error)
            return
        for commands, future in waiting:
            own = [next(replies) for _ in commands]
            if not future.done():
                future.set_result(own)

    async def _script(self, source: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        return (await self._call(("EVAL", source, len(keys), *keys, *arguments)))[0]

    async def read(self, space: Space, keys: Sequence[str]) -> list[bytes | None]:
        return list((await self._call(("MGET", *_keys(space, keys))))[0]) if keys else []

    async def read_user(
        self, key: str, types: Sequence[str], length: int, timed: bool
    ) -> tuple[bytes | None, list[list[bytes]], list[int]]:
        tag = stream_of(key)
        commands: list[Command] = [("GET", _key("user", key, tag))]
        commands += [("ZREVRANGE", _key(f"did:{_hex(type)}", key, tag), 0, length - 1) for type in types]
        if timed := timed and bool(types):
            commands[1] += ("WITHSCORES",)
        raw, *found = await self._call_together(commands)
        if timed:
            return raw, [found[0][::2], *found[1:]], [int(float(at)) for at in found[0][1::2]]
        return raw, found, []

    async def clicks(self, user: str) -> list[Click]:
        types = [name.decode() for name in (await self._call(("SMEMBERS", _key("click", user))))[0]]
        found = await self._call(*(("ZRANGE", _key(f"did:{type}", user), 0, -1, "WITHSCORES") for type in types))
        return [
            Click(user, int(float(at)), entry.decode(), bytes.fromhex(type).decode())
            for type, flat in zip(types, found, strict=True)
            for entry, at in zip(flat[::2], flat[1::2], strict=True)
        ]

    async def keys(self, space: Space | Literal["click"]) -> AsyncIterator[list[str]]:
        place = b""
        while place != b"0":
            ((place, found),) = await self._call(("SCAN", place or 0, "MATCH", f"rankd:{{*}}:{space}:*", "COUNT", 2000))
            yield [parts[3] for key in found if (parts := key.decode().split(":", 3))[2] == space]

    async def swap(self, space: Space, swaps: Sequence[Swap], feed: bytes = b"") -> dict[str, bytes | None]:
        keys = [_STREAM[FEED]]
        arguments: list[Any] = [self._limit[FEED], feed]
        for key, stream, old, new, lines, life, user, clicks, forget in swaps:
            keys += _key(space, key, stream), _STREAM[stream], _key("click", user, stream)
            arguments += old or b"", new, life, self._limit[stream], lines, -1 if forget else len(clicks)
            for click in clicks:
                arguments += _hex(click.type), click.timestamp, click.entry
        return {swaps[index].key: found for index, found in await self._script(_SWAP, keys, arguments)}

    async def add_clicks(self, clicks: Sequence[Click], lines: Sequence[bytes]) -> int:
        keys: list[str] = []
        arguments: list[Any] = []
        for (user, timestamp, entry, type), line in zip(clicks, lines, strict=True):
            keys += _key("click", user, stream := stream_of(user)), _STREAM[stream]
            arguments += _hex(type), timestamp, entry, self._limit[stream], line
        return int(await self._script(_ADD_CLICKS, keys, arguments))

    async def commit_counts(self, cursor: Swap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        every = [_key("state", cursor.key, ITEMS), _STREAM[FEED], *_keys("count", keys)]
        return bool(
            await self._script(_COMMIT_COUNTS, every, [cursor.old or b"", cursor.new, self._limit[FEED], feed, states])
        )

    async def append(self, stream: str, lines: bytes) -> None:
        await self._script(_APPEND, [_STREAM[stream]], [self._limit[stream], lines])

    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, Chunk]]:
        keys, arguments = [_META, *map(_STREAM.__getitem__, offsets)], [secrets.token_hex(8), size, *offsets.values()]
        found, epoch, *parts = await self._script(_CHUNKS, keys, arguments)
        check_format(found)
        chunks = (Chunk(reached - len(lines), lines, end) for reached, lines, end in parts)
        return epoch.decode(), dict(zip(offsets, chunks, strict=True))

    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        await self._script(
            _TRIM, [_META, *map(_STREAM.__getitem__, offsets)], [epoch, *(k + 1 for k in offsets.values())]
        )
