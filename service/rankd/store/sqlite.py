"""The store on one SQLite file, which any number of workers on a machine share."""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from rankd.clock import Clock
from rankd.errors import StoreUnavailable
from rankd.features.schema import MAX_HISTORY
from rankd.store.contract import FEED_ENTRIES, FORMAT, TOMBSTONE_LIFE, Cursor, Feed, Store, Swap, check_format
from rankd.store.history import Click
from rankd.store.records import Kind, encode

T = TypeVar("T")

_TABLES = """
CREATE TABLE IF NOT EXISTS meta (one INTEGER PRIMARY KEY, format INTEGER, epoch TEXT);
CREATE TABLE IF NOT EXISTS records (kind TEXT, id TEXT, value BLOB, expires INTEGER, PRIMARY KEY (kind, id))
    WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS tombstones ON records (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS clicks (user TEXT, at INTEGER, entry BLOB, PRIMARY KEY (user, at, entry)) WITHOUT ROWID;
CREATE UNIQUE INDEX IF NOT EXISTS click_identities ON clicks (user, entry);
CREATE TABLE IF NOT EXISTS feed (sequence INTEGER PRIMARY KEY, ids BLOB);
"""
_NEWEST = "FROM clicks WHERE user = ?1 ORDER BY at DESC, entry DESC"
_TRIM = f"DELETE FROM clicks WHERE user = ?1 AND (at, entry) <= (SELECT at, entry {_NEWEST} LIMIT 1 OFFSET ?2)"
_KEYS_PER_QUERY = 500


class SqliteStore(Store):
    """Reads run on the event loop: in WAL mode they never wait. Writes wait for the disk, so they have a thread."""

    def __init__(self, path: Path, clock: Clock) -> None:
        self._path, self._clock = path, clock
        self._connect()
        self._thread = ThreadPoolExecutor(1, "rankd-sqlite")

    def _connect(self) -> None:
        path = self._path
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Switching to WAL fails at once, without waiting, if another worker is doing the same.
            with FileLock(f"{path}-lock"):
                self._writer = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
                self._writer.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {_TABLES}")
                self._writer.execute("INSERT OR IGNORE INTO meta VALUES (1, ?, ?)", (FORMAT, secrets.token_hex(8)))
            self._reader = sqlite3.connect(path, timeout=2, isolation_level=None, check_same_thread=False)
            found, self._epoch = self._reader.execute("SELECT format, epoch FROM meta").fetchone()
            self._inode = path.stat().st_ino
        check_format(found)

    def _follow_file(self) -> None:
        """Writes to a file that was removed or replaced would be acknowledged and then lost."""
        with self._errors():
            if not self._path.exists() or self._path.stat().st_ino != self._inode:
                self._thread.submit(self._writer.close).result()
                self._reader.close()
                self._connect()

    async def close(self) -> None:
        self._thread.shutdown()
        self._reader.close()
        self._writer.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"The SQLite store {self._path} is not available: {error}") from None

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        with self._errors():
            return self._reader.execute(sql, parameters).fetchall()

    async def _transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            with self._errors(), self._writer as db:
                db.execute("BEGIN IMMEDIATE")
                return work(db)

        self._follow_file()
        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    async def _read(self, kind: Kind, keys: Sequence[str]) -> list[bytes | None]:
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            part = keys[start : start + _KEYS_PER_QUERY]
            sql = f"SELECT id, value FROM records WHERE kind = ? AND id IN ({','.join('?' * len(part))})"
            found.update(self._query(sql, kind, *part))
        return [found.get(key) for key in keys]

    async def _read_user(self, key: str, history_length: int) -> tuple[bytes | None, list[bytes]]:
        (raw,) = await self._read("user", [key])
        rows = self._query(f"SELECT entry {_NEWEST} LIMIT ?2", key, history_length) if history_length else []
        return raw, [entry for (entry,) in rows]

    async def _swap(self, kind: Kind, swaps: Sequence[Swap]) -> list[str]:
        def work(db: sqlite3.Connection) -> list[str]:
            now, lost = self._clock(), []
            for key, old, new, deleted in swaps:
                values = kind, key, new, now + TOMBSTONE_LIFE if deleted else None, old
                written = db.execute(
                    "INSERT INTO records VALUES (?1, ?2, ?3, ?4)"
                    " ON CONFLICT DO UPDATE SET value = ?3, expires = ?4 WHERE value = ?5",
                    values,
                ).rowcount
                if not written:
                    lost.append(key)
                elif deleted and kind == "user":
                    db.execute("DELETE FROM clicks WHERE user = ?", (key,))
            if kind == "item":
                last = db.execute("INSERT INTO feed (ids) VALUES (?)", (encode([s.key for s in swaps]),)).lastrowid
                db.execute("DELETE FROM feed WHERE sequence <= ? - ?", (last, FEED_ENTRIES))
            db.execute("DELETE FROM records WHERE expires < ?", (now,))
            return lost

        return await self._transaction(work)

    async def _add_clicks(self, clicks: Sequence[Click]) -> int:
        def work(db: sqlite3.Connection) -> int:
            rows = [(user, at, entry.encode()) for user, at, entry in clicks]
            added = db.executemany("INSERT OR IGNORE INTO clicks VALUES (?, ?, ?)", rows).rowcount
            db.executemany(_TRIM, [(user, MAX_HISTORY) for user in {click.user for click in clicks}])
            return added

        return await self._transaction(work)

    async def _feed(self, after: int | None) -> Feed:
        self._follow_file()
        ((end,),) = self._query("SELECT coalesce(max(sequence), 0) FROM feed")
        rows = self._query("SELECT ids FROM feed WHERE sequence > ? AND sequence <= ?", after, end)
        return Feed(Cursor(self._epoch, end), [ids for (ids,) in rows])
