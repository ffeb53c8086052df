"""The store on one SQLite file, which any number of workers on a machine share."""

import asyncio
import secrets
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from rankd.clock import system_clock
from rankd.errors import StoreUnavailable
from rankd.features import counters
from rankd.features.schema import MAX_HISTORY
from rankd.store.backend import FORMAT, Backend, Chunk, Health, Space, Swap, check_format
from rankd.store.history import HISTORY_LIFE, Click
from rankd.store.journal import FEED, stream_bytes, stream_of

_TABLES = """
CREATE TABLE IF NOT EXISTS meta (one INTEGER PRIMARY KEY, format INTEGER, epoch TEXT);
CREATE TABLE IF NOT EXISTS records (space TEXT, id TEXT, value BLOB, expires INTEGER, PRIMARY KEY (space, id))
    WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS expiring ON records (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS histories (user TEXT, type TEXT, at INTEGER, entry BLOB, PRIMARY KEY (user, type, at, entry))
    WITHOUT ROWID;
CREATE UNIQUE INDEX IF NOT EXISTS identities ON histories (user, type, entry);
CREATE TABLE IF NOT EXISTS streams (name TEXT PRIMARY KEY, last INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS journal (stream TEXT, last INTEGER, lines BLOB, UNIQUE (stream, last));
"""
_HISTORY = "FROM histories WHERE user = ?1 AND type = ?2"
_NEWEST = f"{_HISTORY} ORDER BY at DESC, entry DESC"
_TRIM = f"DELETE {_HISTORY} AND (at, entry) <= (SELECT at, entry {_NEWEST} LIMIT 1 OFFSET ?3)"
_PUT = "INSERT INTO records VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET value = ?3, expires = ?4"
_EXPIRED = "SELECT id FROM records INDEXED BY expiring WHERE expires < ? AND space = 'click'"
_FORGET_IDLE = f"DELETE FROM histories WHERE user IN ({_EXPIRED})"
_GROW = "INSERT INTO streams VALUES (?1, ?2) ON CONFLICT DO UPDATE SET last = last + ?2 RETURNING last"
_KEYS_PER_QUERY = 500


class SqliteBackend(Backend):
    """Reads run on the event loop: in WAL mode they never wait. Writes wait for the disk, so they have a thread."""

    def __init__(self, path: Path, journal_mb: float) -> None:
        self._path, self._journal_mb = path, journal_mb
        self._connect()
        self._thread = ThreadPoolExecutor(1, "rankd-sqlite")
        self._refusal: str | None = None
        self._probed = False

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

    async def _transaction[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            with self._errors(), self._writer as db:
                db.execute("BEGIN IMMEDIATE")
                return work(db)

        self._follow_file()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, run)
        except StoreUnavailable as error:
            self._refusal = str(error)
            raise

    async def health(self) -> Health:
        def probe(db: sqlite3.Connection) -> None:
            db.execute("INSERT INTO journal VALUES ('probe', 0, zeroblob(250000))")
            db.execute("DELETE FROM journal WHERE stream = 'probe'")

        self._query("SELECT format FROM meta")
        if self._refusal or not self._probed:
            self._probed = True
            with suppress(StoreUnavailable):
                await self._transaction(probe)
                self._refusal = None
        return Health(self._refusal)

    async def read(self, space: Space, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            part = keys[start : start + _KEYS_PER_QUERY]
            sql = f"SELECT id, value FROM records WHERE space = ? AND id IN ({','.join('?' * len(part))})"
            found.update(self._query(sql, space, *part))
        return [found.get(key) for key in keys]

    async def read_user(
        self, key: str, types: Sequence[str], length: int, timed: bool
    ) -> tuple[bytes | None, list[list[bytes]], list[int]]:
        (raw,) = await self.read("user", [key])
        found = [self._query(f"SELECT entry, at {_NEWEST} LIMIT ?3", key, type, length) for type in types]
        return raw, [[entry for entry, _ in rows] for rows in found], [at for rows in found[:timed] for _, at in rows]

    async def clicks(self, user: str) -> list[Click]:
        rows = self._query("SELECT at, entry, type FROM histories WHERE user = ?", user)
        return [Click(user, at, entry.decode(), type) for at, entry, type in rows]

    async def keys(self, space: Space | Literal["click"]) -> AsyncIterator[list[str]]:
        after = ""
        while rows := self._query(
            "SELECT id FROM records WHERE space = ? AND id > ? ORDER BY 1 LIMIT 2000", space, after
        ):
            yield [key for (key,) in rows]
            (after,) = rows[-1]

    async def swap(self, space: Space, swaps: Sequence[Swap], feed: bytes = b"") -> dict[str, bytes | None]:
        def work(db: sqlite3.Connection) -> dict[str, bytes | None]:
            db.execute(_FORGET_IDLE, (now := system_clock(),))
            db.execute("DELETE FROM records WHERE expires < ?", (now,))
            lost = _swap_all(db, space, swaps)
            won = [swap for swap in swaps if swap.key not in lost]
            db.executemany("DELETE FROM histories WHERE user = ?", [(swap.user,) for swap in won if swap.forget])
            db.executemany("DELETE FROM records WHERE space = 'click' AND id = ?", [(s.user,) for s in won if s.forget])
            _add_clicks(db, [click for swap in won for click in swap.clicks])
            self._append(db, [(FEED, feed * bool(won)), *((swap.stream, swap.lines) for swap in won)])
            return lost

        return await self._transaction(work)

    async def add_clicks(self, clicks: Sequence[Click], lines: Sequence[bytes]) -> int:
        def work(db: sqlite3.Connection) -> int:
            added = _add_clicks(db, clicks)
            self._append(db, ((stream_of(clicks[k].user), lines[k]) for k in added))
            return len(added)

        return await self._transaction(work)

    async def commit_counts(self, cursor: Swap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            if _swap_all(db, "state", [cursor]):
                return False
            size, expires = counters.EMPTY.nbytes, system_clock() + counters.LIFE
            db.executemany(
                _PUT, sorted(("count", key, states[k * size : (k + 1) * size], expires) for k, key in enumerate(keys))
            )
            self._append(db, [(FEED, feed)])
            return True

        return await self._transaction(work)

    async def append(self, stream: str, lines: bytes) -> None:
        await self._transaction(lambda db: self._append(db, [(stream, lines)]))

    def _append(self, db: sqlite3.Connection, additions: Iterable[tuple[str, bytes]]) -> None:
        parts = defaultdict(list)
        for stream, lines in additions:
            parts[stream].append(lines)
        for stream in parts:
            if lines := b"".join(parts[stream]):
                ((last,),) = db.execute(_GROW, (stream, len(lines)))
                db.execute("INSERT INTO journal VALUES (?, ?, ?)", (stream, last, lines))
                oldest = last - stream_bytes(stream, self._journal_mb)
                db.execute("DELETE FROM journal WHERE stream = ? AND last < ?", (stream, oldest))

    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, Chunk]]:
        self._follow_file()
        ends, chunks = dict(self._query("SELECT name, last FROM streams")), {}
        select = "SELECT last, lines FROM journal WHERE stream = ? AND last > ? AND last <= ? ORDER BY last"
        for stream, offset in offsets.items():
            end, rows = ends.get(stream, 0), []
            if size and offset < end:
                rows = self._query(select, stream, offset, min(end, offset + size))
                rows = rows or self._query(f"{select} LIMIT 1", stream, offset, end)
            lines = b"".join(lines for _, lines in rows)
            chunks[stream] = Chunk((rows[-1][0] if rows else end) - len(lines), lines, end)
        return self._epoch, chunks

    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        sql = "DELETE FROM journal WHERE stream = ? AND last <= ?"
        await self._transaction(
            lambda db: db.executemany(sql, offsets.items() if epoch == self._epoch else []).rowcount
        )


def _all_change(db: sqlite3.Connection, sql: str, rows: list[Any]) -> list[int]:
    """The indices of the rows that changed something. Usually all do, and one call is enough."""
    db.execute("SAVEPOINT together")
    if db.executemany(sql, rows).rowcount == len(rows):
        return list(range(len(rows)))
    db.execute("ROLLBACK TO together")
    return [k for k, row in enumerate(rows) if db.execute(sql, row).rowcount]


def _swap_all(db: sqlite3.Connection, space: Space, swaps: Sequence[Swap]) -> dict[str, bytes | None]:
    """Returns the values that were in the way."""
    now, select = system_clock(), "SELECT value FROM records WHERE space = ? AND id = ?"
    rows = [(space, swap.key, swap.new, now + swap.life if swap.life else None, swap.old) for swap in swaps]
    won = set(_all_change(db, f"{_PUT} WHERE value = ?5", rows))
    return {row[1]: db.execute(select, row[:2]).fetchone()[0] for k, row in enumerate(rows) if k not in won}


def _add_clicks(db: sqlite3.Connection, clicks: Sequence[Click]) -> list[int]:
    """Returns the indices of those that are new."""
    rows = [(click.user, click.type, click.timestamp, click.entry.encode()) for click in clicks]
    added = _all_change(db, "INSERT OR IGNORE INTO histories VALUES (?, ?, ?, ?)", rows) if rows else []
    grown, expires = {rows[k][:2] for k in added}, system_clock() + HISTORY_LIFE
    db.executemany(_TRIM, [(*history, MAX_HISTORY) for history in grown])
    db.executemany(_PUT, [("click", user, b"", expires) for user in {user for user, _ in grown}])
    return added
