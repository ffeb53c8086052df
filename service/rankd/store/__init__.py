"""The online feature store, which holds users, items, histories, counters and the journal.

`FeatureStore` has the rules, and works on one `Backend`, which `redis/` and `sqlite/` each implement.
"""

from pathlib import Path

from rankd.clock import Clock, system_clock
from rankd.errors import RankdError
from rankd.settings import JOURNAL_MB
from rankd.store.feature_store import FeatureStore


def open_store(
    location: str,
    clock: Clock = system_clock,
    journal_mb: float = JOURNAL_MB,
    timeout_ms: float = 2000,
    *,
    create: bool = True,
) -> FeatureStore:
    """Open the feature store at `location`, which is a Redis URL or the path of a SQLite file.

    `timeout_ms` limits the reads of a rank request. Without `create`, a missing SQLite file raises `NotFound`, and
    nothing is created.
    """
    scheme, is_url, rest = location.partition("://")
    if is_url and scheme in ("redis", "rediss", "unix"):
        from rankd.store.redis.backend import RedisBackend

        return FeatureStore(RedisBackend(location, journal_mb, timeout_ms / 1000), clock)
    if is_url and scheme != "sqlite":
        raise RankdError(f'RANKD_STORE starts with "{scheme}://"; expected a redis:// URL or a SQLite file\'s path.')
    from rankd.store.sqlite.backend import SqliteBackend

    return FeatureStore(SqliteBackend(Path(rest if is_url else location), journal_mb, create), clock)
