"""A SQLite store that is open: its tables, its transactions, and erasing what was deleted. These calls block."""

import secrets
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rankd.store.backend import FORMAT, check_format
from rankd.store.sqlite import clock as sqlite_clock
from rankd.store.sqlite.clock import StoreClock
from rankd.store.sqlite.file import BUSY_SECONDS, SqliteFile

# `deletions` has the place of the last deletion of a user in each stream, until the file has been rebuilt without them.
_TABLES = f"""
CREATE TABLE IF NOT EXISTS meta (one INTEGER PRIMARY KEY, format INTEGER, epoch TEXT);
CREATE TABLE IF NOT EXISTS records (space TEXT, id TEXT, value BLOB, expires INTEGER, PRIMARY KEY (space, id))
    WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS expiring ON records (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS histories (user TEXT, type TEXT, at INTEGER, entry BLOB, PRIMARY KEY (user, type, at, entry))
    WITHOUT ROWID;
CREATE UNIQUE INDEX IF NOT EXISTS identities ON histories (user, type, entry);
CREATE TABLE IF NOT EXISTS streams (name TEXT PRIMARY KEY, last INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS journal (stream TEXT, last INTEGER, lines BLOB, UNIQUE (stream, last));
CREATE TABLE IF NOT EXISTS deletions (stream TEXT PRIMARY KEY, last INTEGER) WITHOUT ROWID;
{sqlite_clock.TABLE}
"""
_STAMP_PAUSE = 1000  # milliseconds
_CHECKPOINT_WAIT = 100  # milliseconds for which a checkpoint waits for readers, and so holds up other writers
_SIZES = "page_count", "freelist_count", "page_size"
_VACUUM_BYTES = 250_000_000  # rebuilding a larger file would hold up writes for many seconds


class Database(SqliteFile):
    def __init__(self, path: Path, create: bool) -> None:
        super().__init__(path, create)
        self._stamped, self._prepared = 0, False
        try:
            if known := self.reader.execute("SELECT 1 FROM sqlite_master WHERE name = 'meta'").fetchall():
                for (found,) in self.reader.execute("SELECT format FROM meta").fetchall():
                    check_format(found)
            try:
                self._prepare()
            except sqlite3.OperationalError:  # a store on a full disk can still be read
                if not known:
                    raise
                self.clock = StoreClock(self.reader)
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        with self.writer as db:
            db.execute("BEGIN IMMEDIATE")
            for statement in _TABLES.split(";"):
                db.execute(statement)
            db.execute("INSERT OR IGNORE INTO meta VALUES (1, ?, ?)", (FORMAT, secrets.token_hex(8)))
            if not db.execute("SELECT 1 FROM clock").fetchall():  # an earlier release left deleted rows in free pages
                db.execute("INSERT OR IGNORE INTO deletions SELECT name, 0 FROM streams")
            self.clock = StoreClock(db)
            self._stamp(db)
        self.check()
        self.writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()  # now it differs from every earlier backup
        self._prepared = True

    def transaction[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        if not self._prepared:
            self._prepare()
        with self.writer as db:
            db.execute("BEGIN IMMEDIATE")
            result = work(db)
            if self.clock() > self._stamped + _STAMP_PAUSE:
                self._stamp(db)
            self.check()
        return result

    def _stamp(self, db: sqlite3.Connection) -> None:
        """Save the time, and change the file's header, by which `SqliteFile` tells it from a backup."""
        self.clock.save(db)
        db.execute(f"PRAGMA user_version = {secrets.randbits(31)}")
        self._stamped = self.clock()

    def empty_wal(self) -> bool:
        """The WAL keeps earlier versions of pages. It cannot be emptied while someone reads an earlier snapshot."""
        self.transaction(self._stamp)
        self.check()
        self.writer.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_WAIT}")
        try:
            ((busy, _, _),) = self.writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            self.writer.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")
        self.transaction(self._stamp)  # an empty WAL has no salt to pair it with the file
        return not busy

    def vacuum_after_deletions(self) -> None:
        """secure_delete misses the copy that a row can leave behind when it moves to another page. VACUUM does not."""
        db = self.writer
        kept = "SELECT 1 FROM journal WHERE stream = deletions.stream AND last <= deletions.last"
        deletions = db.execute(f"SELECT stream, last, EXISTS ({kept}) FROM deletions").fetchall()
        pages, free, size = (db.execute(f"PRAGMA {name}").fetchall()[0][0] for name in _SIZES)
        if deletions and (pages - free) * size <= _VACUUM_BYTES:
            self.check()
            with suppress(sqlite3.OperationalError):  # without room on the disk, it is left to the next time
                db.execute("VACUUM")
                done = [(stream, last) for stream, last, in_journal in deletions if not in_journal]
                self.transaction(lambda db: db.executemany("DELETE FROM deletions WHERE stream = ? AND last = ?", done))
