"""The store on one SQLite file, which any number of workers on a machine share."""

import asyncio
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rankd.errors import NotFound, RankdError, StoreUnavailable
from rankd.features import counters
from rankd.features.schema import MAX_HISTORY
from rankd.store.backend import Backend, BackendHealth, CompareAndSwap, Space, StreamChunk, worth_keeping
from rankd.store.history import HISTORY_LIFE, HistoryEntry
from rankd.store.journal import FEED, stream_bytes, stream_of
from rankd.store.sqlite.database import Database
from rankd.store.sqlite.file import DatabaseReplaced

_HISTORY = "FROM histories WHERE user = ?1 AND type = ?2"
_NEWEST = f"{_HISTORY} ORDER BY at DESC, entry DESC"
_TRIM = f"DELETE {_HISTORY} AND (at, entry) <= (SELECT at, entry {_NEWEST} LIMIT 1 OFFSET ?3)"
_PUT = "INSERT INTO records VALUES (?1, ?2, ?3, ?4) ON CONFLICT (space, id) DO UPDATE SET value = ?3, expires = ?4"
_UPDATE = "UPDATE records SET value = ?3, expires = ?4 WHERE space = ?1 AND id = ?2 AND value = ?5"
_LIVE = "FROM records WHERE (expires IS NULL OR expires >= ?)"
_EXPIRED = "SELECT id FROM records INDEXED BY expiring WHERE expires < ? AND space = 'click'"
_FORGET_IDLE = f"DELETE FROM histories WHERE user IN ({_EXPIRED})"
_GROW = "INSERT INTO streams VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET last = last + ?2"
_END = "(SELECT last FROM streams WHERE name = ?1)"
_KEYS_PER_QUERY = 500
_OLDEST_SQLITE = (3, 24)  # the first with upserts
_ERASING_SECONDS, _PROBE_SECONDS = 5, 2


class SqliteBackend(Backend):
    """Reads run on the event loop: in WAL mode they never wait. Writes wait for the disk, so they have a thread."""

    def __init__(self, path: Path, journal_mb: float, create: bool = True) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise RankdError(
                f"The store {path} needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this Python has "
                f"{sqlite3.sqlite_version}; use a newer build of Python, or set RANKD_STORE to a Redis URL."
            )
        self._path, self._journal_mb, self._create = path.absolute(), journal_mb, create
        with self._errors():
            if not create and not path.exists():
                raise NotFound(f"There is no store at {path}; run `rankd load` or `rankd serve`, or set RANKD_STORE.")
            self._db = Database(self._path, create)
        self._thread = ThreadPoolExecutor(1, "rankd-sqlite")
        self._refusal: str | None = None
        self._probe: asyncio.Task[None] | None = None

    def _follow_file(self) -> None:
        """Writes to a file that was removed or replaced would be acknowledged and then lost."""
        with self._errors():
            if not self._db.is_current():
                old, self._db = self._db, Database(self._path, self._create)
                self._thread.submit(old.close)

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
        self._thread.shutdown()
        with self._errors():
            self._db.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"The SQLite store {self._path} is not available: {error}") from None

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        with self._errors():
            return self._db.reader.execute(sql, parameters).fetchall()

    async def _in_thread[T](self, work: Callable[[Database], T]) -> T:
        """If the file is replaced meanwhile, the work is done again on the new one."""

        async def attempt() -> T:
            self._follow_file()
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work, db := self._db)
            if db is not self._db:
                raise DatabaseReplaced("it was replaced just now; try again.")
            db.check()
            return result

        try:
            with self._errors():
                with suppress(DatabaseReplaced):
                    return await attempt()
                return await attempt()
        except StoreUnavailable as error:
            self._refusal = str(error)
            raise

    async def _transaction[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._in_thread(partial(Database.transaction, work=work))

    async def _empty_wal(self) -> bool:
        deadline = time.monotonic() + _ERASING_SECONDS
        while not (done := await self._in_thread(Database.empty_wal)) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return done

    async def health(self) -> BackendHealth:
        """It tries a write at the first call, and from a failed write until one succeeds."""
        self._follow_file()
        self._query("SELECT format FROM meta")
        if self._probe is None or (self._refusal and self._probe.done()):
            self._probe = asyncio.create_task(self._try_writing())
        if not self._probe.done():
            await asyncio.wait([self._probe], timeout=_PROBE_SECONDS)
        return BackendHealth(self._refusal)

    async def _try_writing(self) -> None:
        def work(db: sqlite3.Connection) -> None:
            db.execute(
                "INSERT INTO journal VALUES ('probe', 0, zeroblob(250000))"
            )  # a full disk may have room for less
            db.execute("DELETE FROM journal WHERE stream = 'probe'")

        with suppress(StoreUnavailable):
            await self._transaction(work)
            self._refusal = None

    async def read(self, space: Space, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        if not quick:
            self._follow_file()
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            part = keys[start : start + _KEYS_PER_QUERY]
            sql = f"SELECT id, value {_LIVE} AND space = ? AND id IN ({','.join('?' * len(part))})"
            found.update(self._query(sql, self._db.clock(), space, *part))
        return [found.get(key) for key in keys]

    async def read_user(
        self, key: str, types: Sequence[str], length: int, timed: bool
    ) -> tuple[bytes | None, list[list[bytes]], list[int]]:
        sql = f"SELECT space, value {_LIVE} AND space IN ('user', 'click') AND id = ?"
        records = dict(self._query(sql, self._db.clock(), key))
        sql = f"SELECT entry, at {_NEWEST} LIMIT ?3"
        found = [self._query(sql, key, type, length) if "click" in records else [] for type in types]
        times = [at for rows in found[:timed] for _, at in rows]
        return records.get("user"), [[entry for entry, _ in rows] for rows in found], times

    async def clicks(self, user: str) -> list[HistoryEntry]:
        self._follow_file()
        if not self._query(f"SELECT 1 {_LIVE} AND space = 'click' AND id = ?", self._db.clock(), user):
            return []
        rows = self._query("SELECT at, entry, type FROM histories WHERE user = ?", user)
        return [HistoryEntry(user, at, entry.decode(), type) for at, entry, type in rows]

    async def keys(self, space: Space | Literal["click"]) -> AsyncIterator[list[str]]:
        self._follow_file()
        after, sql = "", f"SELECT id {_LIVE} AND space = ? AND id > ? ORDER BY 1 LIMIT 2000"
        while rows := self._query(sql, self._db.clock(), space, after):
            yield [key for (key,) in rows]
            (after,) = rows[-1]

    def _expire(self, db: sqlite3.Connection) -> int:
        """Remove the rows that have expired, and return the time."""
        db.execute(_FORGET_IDLE, (now := self._db.clock(),))
        db.execute("DELETE FROM records WHERE expires < ?", (now,))
        return now

    async def swap(self, space: Space, swaps: Sequence[CompareAndSwap], feed: bytes = b"") -> dict[str, bytes | None]:
        def work(db: sqlite3.Connection) -> dict[str, bytes | None]:
            lost = _swap_all(db, space, swaps, now := self._expire(db))
            won = [swap for swap in swaps if swap.key not in lost]
            _add_clicks(db, [click for swap in won if not swap.forget for click in worth_keeping(swap.clicks)], now)
            self._append(db, [(FEED, feed * bool(won)), *((swap.stream, swap.lines) for swap in won)])
            for swap in (swap for swap in won if swap.forget):
                db.execute("DELETE FROM histories WHERE user = ?", (swap.user,))
                db.execute("DELETE FROM records WHERE space = 'click' AND id = ?", (swap.user,))
                db.execute(f"INSERT OR REPLACE INTO deletions VALUES (?1, coalesce({_END}, 0))", (swap.stream,))
            return lost

        lost = await self._transaction(work)
        if any(swap.forget and swap.key not in lost for swap in swaps) and not await self._empty_wal():
            raise StoreUnavailable(
                f"The user is deleted, but their data stays in {self._path}-wal while another program is reading "
                "the store; delete them again when it has finished."
            )
        return lost

    async def add_clicks(self, clicks: Sequence[HistoryEntry], lines: Sequence[bytes]) -> int:
        def work(db: sqlite3.Connection) -> int:
            added = _add_clicks(db, clicks, self._expire(db))
            self._append(db, ((stream_of(clicks[k].user), lines[k]) for k in added))
            return len(added)

        return await self._transaction(work)

    async def remove_clicks(self, clicks: Sequence[HistoryEntry]) -> None:
        if rows := [(click.user, click.type, click.entry.encode()) for click in clicks]:
            await self._transaction(lambda db: db.executemany(f"DELETE {_HISTORY} AND entry = ?3", rows).rowcount)

    async def commit_counts(self, cursor: CompareAndSwap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            if _swap_all(db, "state", [cursor], now := self._expire(db)):
                return False
            size, expires = counters.EMPTY.nbytes, now + counters.LIFE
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
                db.execute(_GROW, (stream, len(lines)))
                db.execute(f"INSERT INTO journal VALUES (?1, {_END}, ?2)", (stream, lines))
                limit = stream_bytes(stream, self._journal_mb)
                db.execute(f"DELETE FROM journal WHERE stream = ?1 AND last < {_END} - ?2", (stream, limit))

    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, StreamChunk]]:
        self._follow_file()
        ends, chunks = dict(self._query("SELECT name, last FROM streams")), {}
        select = "SELECT last, lines FROM journal WHERE stream = ? AND last > ? AND last <= ? ORDER BY last"
        for stream, offset in offsets.items():
            end, rows = ends.get(stream, 0), []
            if size and offset < end:
                rows = self._query(select, stream, offset, min(end, offset + size))
                rows = rows or self._query(f"{select} LIMIT 1", stream, offset, end)
            lines = b"".join(lines for _, lines in rows)
            chunks[stream] = StreamChunk((rows[-1][0] if rows else end) - len(lines), lines, end)
        return self._query("SELECT epoch FROM meta")[0][0], chunks

    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        def work(db: sqlite3.Connection) -> None:
            # A stream that is shorter than the place comes from a backup, and what it holds may be new.
            sql = f"DELETE FROM journal WHERE stream = ?1 AND last <= ?2 AND ?2 <= {_END}"
            if db.execute("SELECT epoch FROM meta").fetchall() == [(epoch,)]:
                db.executemany(sql, offsets.items())

        await self._transaction(work)
        await self._in_thread(Database.vacuum_after_deletions)
        await self._empty_wal()  # if a reader is in the way, the next trim does it


def _all_change(db: sqlite3.Connection, sql: str, rows: list[Any]) -> list[int]:
    """The indices of the rows that changed something. Usually all do, and one call is enough."""
    if not rows:
        return []
    db.execute("SAVEPOINT together")
    if db.executemany(sql, rows).rowcount == len(rows):
        return list(range(len(rows)))
    db.execute("ROLLBACK TO together")
    return [k for k, row in enumerate(rows) if db.execute(sql, row).rowcount]


def _swap_all(
    db: sqlite3.Connection, space: Space, swaps: Sequence[CompareAndSwap], now: int
) -> dict[str, bytes | None]:
    """Returns the values that were in the way."""
    rows = [(space, swap.key, swap.new, now + swap.life if swap.life else None, swap.old or b"") for swap in swaps]
    lost: dict[str, bytes | None] = {}
    for sql, part in (
        (f"{_PUT} WHERE value = ?5", [r for r in rows if not r[4]]),
        (_UPDATE, [r for r in rows if r[4]]),
    ):
        won = set(_all_change(db, sql, part))
        for key in (row[1] for k, row in enumerate(part) if k not in won):
            found = db.execute("SELECT value FROM records WHERE space = ? AND id = ?", (space, key)).fetchone()
            lost[key] = found[0] if found else None
    return lost


def _add_clicks(db: sqlite3.Connection, clicks: Sequence[HistoryEntry], now: int) -> list[int]:
    """Returns the indices of those that are new."""
    rows = [(click.user, click.type, click.timestamp, click.entry.encode()) for click in clicks]
    added = _all_change(db, "INSERT OR IGNORE INTO histories VALUES (?, ?, ?, ?)", rows)
    grown, expires = {rows[k][:2] for k in added}, now + HISTORY_LIFE
    db.executemany(_TRIM, [(*history, MAX_HISTORY) for history in grown])
    db.executemany(_PUT, [("click", user, b"", expires) for user in {user for user, _ in grown}])
    return added
