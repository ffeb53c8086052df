"""Where users, items and histories live: one contract, on Redis or SQLite."""

from pathlib import Path

from rankd.clock import Clock, system_clock
from rankd.errors import RankdError
from rankd.store.contract import Store


def open_store(location: str, clock: Clock = system_clock) -> Store:
    """`location` is a Redis URL or the path of a SQLite file."""
    scheme, is_url, rest = location.partition("://")
    if is_url and scheme in ("redis", "rediss", "unix"):
        from rankd.store.redis import RedisStore

        return RedisStore(location)
    if is_url and scheme != "sqlite":
        raise RankdError(f'RANKD_STORE starts with "{scheme}://"; expected a redis:// URL or a SQLite file\'s path.')
    from rankd.store.sqlite import SqliteStore

    return SqliteStore(Path(rest if is_url else location), clock)
