"""An open SQLite store: its tables, its transactions, and the erasure of deleted data. All calls here block."""

import secrets
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rankd.store.backend import FORMAT, check_format
from rankd.store.sqlite import clock as sqlite_clock
from rankd.store.sqlite.clock import StoreClock
from rankd.store.sqlite.file import BUSY_SECONDS, SqliteFile

# meta       has one row, with the store's format and epoch.
# records    holds every keyed value with its expiry. A row in the space "click" holds the TTL of a user's histories.
# histories  has a row for each history entry.
# streams    holds the offset at which each journal stream ends.
# journal    holds the streams' lines in batches, each with the offset at which it ends.
# deletions  holds the offset of each stream's latest user deletion, until the file has been rebuilt without that data.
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
_STAMP_INTERVAL_MS = 1000
_CHECKPOINT_WAIT_MS = 100  # while a checkpoint waits for readers, it holds up other writers
_MAX_VACUUM_BYTES = 250_000_000  # rebuilding a larger file would hold up writes for many seconds


class Database(SqliteFile):
    """A `SqliteFile` with rankd's tables and the store's clock."""

    def __init__(self, path: Path, create: bool) -> None:
        super().__init__(path, create)
        self._stamped_at = 0
        self._prepared = False
        try:
            if has_tables := self.reader.execute("SELECT 1 FROM sqlite_master WHERE name = 'meta'").fetchall():
                for (found,) in self.reader.execute("SELECT format FROM meta").fetchall():
                    check_format(found)
            try:
                self._prepare()
            except sqlite3.OperationalError:  # a store on a full disk can still be read
                if not has_tables:
                    raise
                self.clock = StoreClock(self.reader)
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        """Create the tables that are missing, and start the clock."""
        with self.writer as db:
            db.execute("BEGIN IMMEDIATE")
            for statement in _TABLES.split(";"):
                db.execute(statement)
            db.execute("INSERT OR IGNORE INTO meta VALUES (1, ?, ?)", (FORMAT, secrets.token_hex(8)))
            if not db.execute("SELECT 1 FROM clock").fetchall():  # an earlier release left deleted rows in free pages
                db.execute("INSERT OR IGNORE INTO deletions SELECT name, 0 FROM streams")
            self.clock = StoreClock(db)
            self._stamp(db)
        self.require_current()
        # The checkpoint puts the new stamp into the file, so that it differs from every earlier backup.
        self.writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._prepared = True

    def transaction[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` in a write transaction. If the file has been replaced, roll back and raise DatabaseReplaced."""
        if not self._prepared:
            self._prepare()
        with self.writer as db:
            db.execute("BEGIN IMMEDIATE")
            result = work(db)
            if self.clock() > self._stamped_at + _STAMP_INTERVAL_MS:
                self._stamp(db)
            self.require_current()
        return result

    def _stamp(self, db: sqlite3.Connection) -> None:
        """Save the clock, and randomise the header, by which `SqliteFile` tells this file from a backup."""
        self.clock.save(db)
        db.execute(f"PRAGMA user_version = {secrets.randbits(31)}")
        self._stamped_at = self.clock()

    def empty_wal(self) -> bool:
        """Truncate the WAL, which keeps earlier versions of pages, and say whether that worked.

        It does not work while another connection is reading an earlier snapshot.
        """
        self.transaction(self._stamp)
        self.require_current()
        self.writer.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_WAIT_MS}")
        try:
            ((busy, _, _),) = self.writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            self.writer.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")
        self.transaction(self._stamp)  # an empty WAL has no salt, so nothing would pair it with the file
        return not busy

    def vacuum_after_deletions(self) -> None:
        """Rebuild the file if users have been deleted, so that no byte of theirs stays in it.

        `secure_delete` alone misses the copy that a row can leave behind when it moves to another page. A deletion
        stays listed for as long as the journal holds entries from before it, since those need a VACUUM too.
        """
        db = self.writer
        kept = "SELECT 1 FROM journal WHERE stream = deletions.stream AND last <= deletions.last"
        deletions = db.execute(f"SELECT stream, last, EXISTS ({kept}) FROM deletions").fetchall()
        pages, free_pages, page_size = (
            db.execute(f"PRAGMA {name}").fetchall()[0][0] for name in ("page_count", "freelist_count", "page_size")
        )
        if deletions and (pages - free_pages) * page_size <= _MAX_VACUUM_BYTES:
            self.require_current()
            with suppress(sqlite3.OperationalError):  # if the disk has no room, the next trim tries again
                db.execute("VACUUM")
                done = [(stream, last) for stream, last, in_journal in deletions if not in_journal]
                self.transaction(lambda db: db.executemany("DELETE FROM deletions WHERE stream = ? AND last = ?", done))
