"""The names of rankd's keys in Redis.

The hash tag in braces is the name of a journal stream: one of the 16 user shards, "items" or "rankings". Keys that one
atomic write changes share a tag, so a Redis Cluster keeps them on one node.

rankd:{<tag>}:<space>:<key>       A value, such as a user's record or an item's counters.
rankd:{<tag>}:click:<user>        The set of event types for which the user has a history.
rankd:{<tag>}:did:<type>:<user>   The history of one event type: a sorted set, scored by time. The type is in hex.
rankd:{<tag>}:journal             A Redis stream. Each entry's id is the byte offset at which its lines end.
rankd:{<tag>}:journal:end         The offset at which that stream ends.
rankd:{items}:feed, …:feed:end    The same two keys for the change feed, which keeps the workers' caches fresh.
rankd:{items}:meta                A hash with the store's format and epoch.
"""

from collections.abc import Iterable, Sequence

from rankd.store.backend import KeySpace
from rankd.store.journal import FEED, ITEMS, STREAMS, stream_of

STREAM_KEYS = {stream: f"rankd:{{{stream}}}:journal" for stream in STREAMS} | {FEED: "rankd:{items}:feed"}
META_KEY = "rankd:{items}:meta"


def hash_tag(stream: str) -> str:
    """Return a stream's hash tag. The feed shares that of the items, so that one script can write to both."""
    return ITEMS if stream == FEED else stream


def value_key(space: str, key: str, tag: str) -> str:
    return f"rankd:{{{tag}}}:{space}:{key}"


def value_keys(space: KeySpace, keys: Sequence[str]) -> list[str]:
    """Return the Redis keys to read. A user's record lies in that user's shard, and other values with the items."""
    if space == "user":
        return [value_key(space, key, stream_of(key)) for key in keys]
    prefix = value_key(space, "", ITEMS)
    return [prefix + key for key in keys]


def encode_type(event_type: str) -> str:
    """Write an event type in hex. With a colon in it, one type and user could otherwise spell another pair's key."""
    return event_type.encode().hex()


def types_key(user: str, tag: str) -> str:
    """Return the key of the set that lists the event types for which a user has a history."""
    return value_key("click", user, tag)


def history_key(user_types: str, encoded_type: str) -> str:
    """Derive a history's key from its user's `types_key`. The Lua scripts derive it in the same way."""
    return user_types.replace(":click:", f":did:{encoded_type}:", 1)


def end_keys(streams: Iterable[str]) -> list[str]:
    """Return the keys that hold these streams' end offsets, once each and in no fixed order."""
    return [f"{STREAM_KEYS[stream]}:end" for stream in set(streams)]
