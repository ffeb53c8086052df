"""The store on Redis.

rankd:{<shard>}:user:<id>      a user's record      the hash tag keeps a user's keys on one node
rankd:{<shard>}:click:<id>     the history, a sorted set scored by time
rankd:{items}:item:<id>        an item's record
rankd:{items}:feed             a stream of changed ids, numbered without gaps
rankd:{items}:meta             format, epoch and the feed's last number
"""

import secrets
from collections.abc import Sequence
from typing import Any

from redis.asyncio import BlockingConnectionPool
from redis.exceptions import RedisError
from xxhash import xxh3_64_intdigest

from rankd.errors import RankdError, StoreUnavailable
from rankd.features.schema import MAX_HISTORY
from rankd.store.contract import FEED_ENTRIES, FORMAT, TOMBSTONE_LIFE, Cursor, Feed, Store, Swap, check_format
from rankd.store.history import Click
from rankd.store.records import Kind, encode

SHARDS = 64
_FEED, _META = "rankd:{items}:feed", "rankd:{items}:meta"
_TIMEOUT = 2.0

# KEYS: n records, then n histories (users) or the feed and meta (items). ARGV: kind, ids, then old, new, deleted.
_SWAP = f"""
local n, lost = (#ARGV - 2) / 3, {{}}
for i = 1, n do
  if (redis.call('GET', KEYS[i]) or '') ~= ARGV[3 * i] then
    lost[#lost + 1] = i - 1
  elseif ARGV[3 * i + 2] == '1' then
    redis.call('SET', KEYS[i], ARGV[3 * i + 1], 'PX', {TOMBSTONE_LIFE})
    if ARGV[1] == 'user' then redis.call('DEL', KEYS[n + i]) end
  else
    redis.call('SET', KEYS[i], ARGV[3 * i + 1])
  end
end
if ARGV[1] == 'item' then
  local sequence = redis.call('HINCRBY', KEYS[n + 2], 'sequence', 1)
  if sequence == 1 then redis.call('DEL', KEYS[n + 1]) end
  redis.call('XADD', KEYS[n + 1], 'MAXLEN', {FEED_ENTRIES}, string.format('%d-0', sequence), 'ids', ARGV[2])
end
return lost
"""

_ADD_CLICKS = f"""
local added = 0
for i, key in ipairs(KEYS) do
  if redis.call('ZADD', key, 'NX', ARGV[2 * i - 1], ARGV[2 * i]) == 1 then
    added = added + 1
    redis.call('ZREMRANGEBYRANK', key, 0, -{MAX_HISTORY + 1})
  end
end
return added
"""

_READ_FEED = f"""
if redis.call('HEXISTS', KEYS[2], 'epoch') == 0 then
  redis.call('HSET', KEYS[2], 'epoch', ARGV[1], 'format', {FORMAT})
end
local reply = redis.call('HMGET', KEYS[2], 'format', 'epoch', 'sequence')
if ARGV[2] ~= '' then
  for _, entry in ipairs(redis.call('XRANGE', KEYS[1], ARGV[2], '+')) do reply[#reply + 1] = entry[2][2] end
end
reply[3] = reply[3] or 0
return reply
"""


def _user_key(what: str, user: str) -> str:
    return f"rankd:{{{xxh3_64_intdigest(user.encode()) % SHARDS}}}:{what}:{user}"


def _record_keys(kind: Kind, keys: Sequence[str]) -> list[str]:
    return [_user_key("user", key) for key in keys] if kind == "user" else [f"rankd:{{items}}:item:{k}" for k in keys]


class RedisStore(Store):
    def __init__(self, url: str) -> None:
        try:
            self._pool = BlockingConnectionPool.from_url(
                url, protocol=2, timeout=_TIMEOUT, socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT
            )
            self._pool.make_connection()  # it does not connect, but it checks the URL's options
        except (ValueError, TypeError):
            raise RankdError("RANKD_STORE is not a valid Redis URL; expected redis://host:port/db.") from None

    async def close(self) -> None:
        await self._pool.disconnect()

    async def _call(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Send the commands in one round trip."""
        try:
            connection = await self._pool.get_connection()
            try:
                await connection.send_packed_command(connection.pack_commands(commands))
                return [await connection.read_response() for _ in commands]
            except BaseException:
                await connection.disconnect()  # or its next user would read the replies that are left
                raise
            finally:
                await self._pool.release(connection)
        except (RedisError, OSError) as error:
            raise StoreUnavailable(f"Redis is not available: {error}") from None

    async def _script(self, source: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        return (await self._call(("EVAL", source, len(keys), *keys, *arguments)))[0]

    async def _read(self, kind: Kind, keys: Sequence[str]) -> list[bytes | None]:
        return list((await self._call(("MGET", *_record_keys(kind, keys))))[0]) if keys else []

    async def _read_user(self, key: str, history_length: int) -> tuple[bytes | None, list[bytes]]:
        profile = ("GET", _user_key("user", key))
        if not history_length:
            return (await self._call(profile))[0], []
        raw, entries = await self._call(profile, ("ZREVRANGE", _user_key("click", key), 0, history_length - 1))
        return raw, entries

    async def _swap(self, kind: Kind, swaps: Sequence[Swap]) -> list[str]:
        ids = [swap.key for swap in swaps]
        others = [_user_key("click", key) for key in ids] if kind == "user" else [_FEED, _META]
        values = [value for swap in swaps for value in (swap.old or b"", swap.new, int(swap.deleted))]
        lost = await self._script(_SWAP, _record_keys(kind, ids) + others, [kind, encode(ids), *values])
        return [ids[index] for index in lost]

    async def _add_clicks(self, clicks: Sequence[Click]) -> int:
        keys = [_user_key("click", click.user) for click in clicks]
        return int(await self._script(_ADD_CLICKS, keys, [v for c in clicks for v in (c.timestamp, c.entry)]))

    async def _feed(self, after: int | None) -> Feed:
        arguments = [secrets.token_hex(8), "" if after is None else after + 1]
        found, epoch, sequence, *entries = await self._script(_READ_FEED, [_FEED, _META], arguments)
        check_format(found)
        return Feed(Cursor(epoch.decode(), int(sequence)), entries)
