"""The feature store's backend on one SQLite file, which any number of workers on one machine can share."""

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
from rankd.features.schema import IMPRESSION
from rankd.store.backend import Backend, BackendHealth, CompareAndSwap, KeySpace, StoredUser, StreamChunk, drop_overflow
from rankd.store.history import HISTORY_TTL, IMPRESSION_TTL, HistoryEntry, history_limit
from rankd.store.journal import FEED, stream_bytes, stream_of
from rankd.store.sqlite.database import Database
from rankd.store.sqlite.file import DatabaseReplaced

_FROM_HISTORY = "FROM histories WHERE user = ?1 AND type = ?2"
_FROM_NEWEST_FIRST = f"{_FROM_HISTORY} ORDER BY at DESC, entry DESC"
_FROM_UNEXPIRED = "FROM records WHERE (expires IS NULL OR expires >= ?)"
_TRIM_HISTORY = f"DELETE {_FROM_HISTORY} AND (at, entry) <= (SELECT at, entry {_FROM_NEWEST_FIRST} LIMIT 1 OFFSET ?3)"
_UPSERT = "INSERT INTO records VALUES (?1, ?2, ?3, ?4) ON CONFLICT (space, id) DO UPDATE SET value = ?3, expires = ?4"
_EXTEND_LIFE = (
    "INSERT INTO records VALUES ('click', ?1, x'', ?2) ON CONFLICT (space, id) DO UPDATE SET expires = max(expires, ?2)"
)
_INSERT_IF_EMPTY = f"{_UPSERT} WHERE value = ?5"
_UPDATE_IF_EQUAL = "UPDATE records SET value = ?3, expires = ?4 WHERE space = ?1 AND id = ?2 AND value = ?5"
_IDLE_USERS = "SELECT id FROM records INDEXED BY expiring WHERE expires < ? AND space = 'click'"
_DELETE_IDLE_HISTORIES = f"DELETE FROM histories WHERE user IN ({_IDLE_USERS})"
_EXTEND_STREAM = "INSERT INTO streams VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET last = last + ?2"
_STREAM_END = "(SELECT last FROM streams WHERE name = ?1)"

_KEYS_PER_QUERY = 500
_OLDEST_SQLITE = (3, 24)  # the first release with upserts
_ERASING_SECONDS = 5  # how long a deletion waits for readers, before it gives up on emptying the WAL
_PROBE_SECONDS = 2  # how long a health check waits for its trial write


class SqliteBackend(Backend):
    """A `Backend` on a SQLite file, in which each write method is one transaction.

    Reads run on the event loop, because in WAL mode they never wait. Writes wait for the disk, so they have a thread.
    """

    def __init__(self, path: Path, journal_mb: float, create: bool = True) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise RankdError(
                f"The store {path} needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this Python has "
                f"{sqlite3.sqlite_version}; use a newer build of Python, or set RANKD_STORE to a Redis URL."
            )
        self._path = path.absolute()
        self._journal_mb = journal_mb
        self._create = create
        with self._translate_errors():
            if not create and not path.exists():
                raise NotFound(f"There is no store at {path}; run `rankd load` or `rankd serve`, or set RANKD_STORE.")
            self._db = Database(self._path, create)
        self._thread = ThreadPoolExecutor(1, "rankd-sqlite")
        self._refusal: str | None = None  # why the last write failed, until a trial write succeeds
        self._probe: asyncio.Task[None] | None = None

    def _reopen_if_replaced(self) -> None:
        """Open the file again if it was removed or replaced. Writes to the old one would be acknowledged and lost."""
        with self._translate_errors():
            if not self._db.is_current():
                old, self._db = self._db, Database(self._path, self._create)
                self._thread.submit(old.close)

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
        self._thread.shutdown()
        with self._translate_errors():
            self._db.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"The SQLite store {self._path} is not available: {error}") from None

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        with self._translate_errors():
            return self._db.reader.execute(sql, parameters).fetchall()

    async def _in_thread[T](self, work: Callable[[Database], T]) -> T:
        """Run `work` on the writer's thread. If the file is replaced meanwhile, it runs once more on the new file."""

        async def attempt() -> T:
            self._reopen_if_replaced()
            db = self._db
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work, db)
            if db is not self._db:
                raise DatabaseReplaced("it was replaced just now; try again.")
            db.require_current()
            return result

        try:
            with self._translate_errors():
                with suppress(DatabaseReplaced):
                    return await attempt()
                return await attempt()
        except StoreUnavailable as error:
            self._refusal = str(error)
            raise

    async def _transaction[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._in_thread(partial(Database.transaction, work=work))

    async def _empty_wal(self) -> bool:
        """Try for a few seconds to empty the WAL, which holds old versions of rows, and say whether that worked."""
        deadline = time.monotonic() + _ERASING_SECONDS
        while not (done := await self._in_thread(Database.empty_wal)) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return done

    async def health(self) -> BackendHealth:
        """Check that reads work. A trial write is made at the first call, and after a failed write until one works."""
        self._reopen_if_replaced()
        self._query("SELECT format FROM meta")
        if self._probe is None or (self._refusal and self._probe.done()):
            self._probe = asyncio.create_task(self._try_writing())
        if not self._probe.done():
            await asyncio.wait([self._probe], timeout=_PROBE_SECONDS)
        return BackendHealth(self._refusal)

    async def _try_writing(self) -> None:
        def work(db: sqlite3.Connection) -> None:
            # The row is large because a full disk may still have room for a small one.
            db.execute("INSERT INTO journal VALUES ('probe', 0, zeroblob(250000))")
            db.execute("DELETE FROM journal WHERE stream = 'probe'")

        with suppress(StoreUnavailable):
            await self._transaction(work)
            self._refusal = None

    async def read(self, space: KeySpace, keys: Sequence[str], *, quick: bool = False) -> list[bytes | None]:
        if not quick:
            self._reopen_if_replaced()
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            part = keys[start : start + _KEYS_PER_QUERY]
            sql = f"SELECT id, value {_FROM_UNEXPIRED} AND space = ? AND id IN ({','.join('?' * len(part))})"
            found.update(self._query(sql, self._db.clock(), space, *part))
        return [found.get(key) for key in keys]

    async def read_user(self, key: str, lengths: Mapping[str, int], timed: bool) -> StoredUser:
        sql = f"SELECT space, value {_FROM_UNEXPIRED} AND space IN ('user', 'click') AND id = ?"
        records = dict(self._query(sql, self._db.clock(), key))
        sql = f"SELECT entry, at {_FROM_NEWEST_FIRST} LIMIT ?3"
        # Without its "click" record, a user's histories have expired, even if their rows are still there.
        histories = [self._query(sql, key, *wanted) if "click" in records else [] for wanted in lengths.items()]
        times = [[at for _, at in rows] for rows in histories] if timed else []
        return StoredUser(records.get("user"), [[entry for entry, _ in rows] for rows in histories], times)

    async def read_history(self, user: str) -> list[HistoryEntry]:
        self._reopen_if_replaced()
        if not self._query(f"SELECT 1 {_FROM_UNEXPIRED} AND space = 'click' AND id = ?", self._db.clock(), user):
            return []
        rows = self._query("SELECT at, entry, type FROM histories WHERE user = ?", user)
        return [HistoryEntry(user, at, entry.decode(), type) for at, entry, type in rows]

    async def keys(self, space: KeySpace | Literal["click"]) -> AsyncIterator[list[str]]:
        self._reopen_if_replaced()
        sql = f"SELECT id {_FROM_UNEXPIRED} AND space = ? AND id > ? ORDER BY 1 LIMIT 2000"
        after = ""
        while rows := self._query(sql, self._db.clock(), space, after):
            yield [key for (key,) in rows]
            (after,) = rows[-1]

    def _expire(self, db: sqlite3.Connection) -> int:
        """Remove the rows whose TTL has passed, and return the store's current time."""
        now = self._db.clock()
        db.execute(_DELETE_IDLE_HISTORIES, (now,))
        db.execute("DELETE FROM records WHERE expires < ?", (now,))
        return now

    async def swap(
        self, space: KeySpace, swaps: Sequence[CompareAndSwap], feed: bytes = b""
    ) -> dict[str, bytes | None]:
        def work(db: sqlite3.Connection) -> dict[str, bytes | None]:
            now = self._expire(db)
            conflicts = _compare_and_swap(db, space, swaps, now)
            applied = [swap for swap in swaps if swap.key not in conflicts]
            clicks = [click for swap in applied if not swap.forget for click in drop_overflow(swap.history_entries)]
            _add_history_entries(db, clicks, now)
            self._append(db, [(FEED, feed if applied else b""), *((swap.stream, swap.lines) for swap in applied)])
            for swap in applied:
                if swap.forget:
                    _delete_user(db, swap.user, swap.stream)
            return conflicts

        conflicts = await self._transaction(work)
        deleted_a_user = any(swap.forget and swap.key not in conflicts for swap in swaps)
        if deleted_a_user and not await self._empty_wal():
            raise StoreUnavailable(
                f"The user is deleted, but their data stays in {self._path}-wal while another program is reading "
                "the store; delete them again when it has finished."
            )
        return conflicts

    async def add_history_entries(self, clicks: Sequence[HistoryEntry], lines: Sequence[bytes]) -> int:
        def work(db: sqlite3.Connection) -> int:
            added = _add_history_entries(db, clicks, self._expire(db))
            self._append(db, ((stream_of(clicks[k].user), lines[k]) for k in added))
            return len(added)

        return await self._transaction(work)

    async def remove_history_entries(self, clicks: Sequence[HistoryEntry]) -> None:
        if rows := [(click.user, click.type, click.entry.encode()) for click in clicks]:
            sql = f"DELETE {_FROM_HISTORY} AND entry = ?3"
            await self._transaction(lambda db: db.executemany(sql, rows).rowcount)

    async def commit_counts(self, cursor: CompareAndSwap, keys: Sequence[str], states: bytes, feed: bytes) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            now = self._expire(db)
            if _compare_and_swap(db, "state", [cursor], now):
                return False
            size, expires = counters.EMPTY.nbytes, now + counters.TTL
            rows = (("count", key, states[k * size : (k + 1) * size], expires) for k, key in enumerate(keys))
            db.executemany(_UPSERT, sorted(rows))
            self._append(db, [(FEED, feed)])
            return True

        return await self._transaction(work)

    async def append(self, stream: str, lines: bytes) -> None:
        await self._transaction(lambda db: self._append(db, [(stream, lines)]))

    def _append(self, db: sqlite3.Connection, additions: Iterable[tuple[str, bytes]]) -> None:
        """Write one journal row for each stream that has lines, and drop the oldest rows that exceed its limit."""
        parts = defaultdict(list)
        for stream, lines in additions:
            parts[stream].append(lines)
        for stream in parts:
            if lines := b"".join(parts[stream]):
                db.execute(_EXTEND_STREAM, (stream, len(lines)))
                db.execute(f"INSERT INTO journal VALUES (?1, {_STREAM_END}, ?2)", (stream, lines))
                limit = stream_bytes(stream, self._journal_mb)
                db.execute(f"DELETE FROM journal WHERE stream = ?1 AND last < {_STREAM_END} - ?2", (stream, limit))

    async def chunks(self, offsets: Mapping[str, int], size: int) -> tuple[str, dict[str, StreamChunk]]:
        self._reopen_if_replaced()
        ends = dict(self._query("SELECT name, last FROM streams"))
        select = "SELECT last, lines FROM journal WHERE stream = ? AND last > ? AND last <= ? ORDER BY last"
        chunks = {}
        for stream, offset in offsets.items():
            end, rows = ends.get(stream, 0), []
            if size and offset < end:
                rows = self._query(select, stream, offset, min(end, offset + size))
                # No row ends in that range if the next one is large, or if the stream was trimmed past the offset.
                rows = rows or self._query(f"{select} LIMIT 1", stream, offset, end)
            lines = b"".join(lines for _, lines in rows)
            reached = rows[-1][0] if rows else end
            chunks[stream] = StreamChunk(reached - len(lines), lines, end)
        return self._query("SELECT epoch FROM meta")[0][0], chunks

    async def trim(self, epoch: str, offsets: Mapping[str, int]) -> None:
        def work(db: sqlite3.Connection) -> None:
            # A stream that ends before the offset is left alone: it comes from a backup, so its rows may be new.
            sql = f"DELETE FROM journal WHERE stream = ?1 AND last <= ?2 AND ?2 <= {_STREAM_END}"
            if db.execute("SELECT epoch FROM meta").fetchall() == [(epoch,)]:
                db.executemany(sql, offsets.items())

        await self._transaction(work)
        await self._in_thread(Database.vacuum_after_deletions)
        await self._empty_wal()  # if a reader is in the way, the next trim does it


def _execute_each(db: sqlite3.Connection, sql: str, rows: list[Any]) -> list[int]:
    """Run the statement for each row, and return the indices of the rows that changed something.

    Usually all of them do, and one `executemany` is enough. Otherwise that is undone and the rows run one at a time.
    """
    if not rows:
        return []
    db.execute("SAVEPOINT batch")
    if db.executemany(sql, rows).rowcount == len(rows):
        return list(range(len(rows)))
    db.execute("ROLLBACK TO batch")
    return [k for k, row in enumerate(rows) if db.execute(sql, row).rowcount]


def _compare_and_swap(
    db: sqlite3.Connection, space: KeySpace, swaps: Sequence[CompareAndSwap], now: int
) -> dict[str, bytes | None]:
    """Replace the values that are still as expected, and return the current value of every other key."""
    inserts = [swap for swap in swaps if not swap.old]
    updates = [swap for swap in swaps if swap.old]
    conflicts: dict[str, bytes | None] = {}
    for sql, group in ((_INSERT_IF_EMPTY, inserts), (_UPDATE_IF_EQUAL, updates)):
        rows = [
            (space, swap.key, swap.new, now + swap.ttl_ms if swap.ttl_ms else None, swap.old or b"") for swap in group
        ]
        applied = set(_execute_each(db, sql, rows))
        for key in (swap.key for k, swap in enumerate(group) if k not in applied):
            found = db.execute("SELECT value FROM records WHERE space = ? AND id = ?", (space, key)).fetchone()
            conflicts[key] = found[0] if found else None
    return conflicts


def _add_history_entries(db: sqlite3.Connection, clicks: Sequence[HistoryEntry], now: int) -> list[int]:
    """Add the entries that are new and return their indices. Histories that grew are trimmed and get a new TTL."""
    rows = [(click.user, click.type, click.timestamp, click.entry.encode()) for click in clicks]
    added = _execute_each(db, "INSERT OR IGNORE INTO histories VALUES (?, ?, ?, ?)", rows)
    grown = {rows[k][:2] for k in added}
    db.executemany(_TRIM_HISTORY, [(user, event_type, history_limit(event_type)) for user, event_type in grown])
    db.executemany(_EXTEND_LIFE, [(user, now + IMPRESSION_TTL) for user, type in grown if type == IMPRESSION])
    acted = {user for user, type in grown if type != IMPRESSION}
    db.executemany(_UPSERT, [("click", user, b"", now + HISTORY_TTL) for user in acted])
    return added


def _delete_user(db: sqlite3.Connection, user: str, stream: str) -> None:
    """Remove a user's histories, and record the deletion so that the next trim erases it from the file's pages."""
    db.execute("DELETE FROM histories WHERE user = ?", (user,))
    db.execute("DELETE FROM records WHERE space = 'click' AND id = ?", (user,))
    db.execute(f"INSERT OR REPLACE INTO deletions VALUES (?1, coalesce({_STREAM_END}, 0))", (stream,))
