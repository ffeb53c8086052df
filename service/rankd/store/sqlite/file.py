"""A SQLite store's files: private to their owner, and safe to replace with a backup while workers have them open.

SQLite applies whatever `-wal` file lies beside a database, so a backup that met the old one would be corrupted. The
`-lock` file therefore holds a `WalPairing`, which says what database the WAL was written for. A WAL is discarded only on
proof that the database is another one, never after a crash or because its folder was copied.
"""

import fcntl
import os
import shutil
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from rankd.durable import make_private, replacing

BUSY_SECONDS = 30

# The layout is in https://sqlite.org/fileformat2.html.
_HEADER, _WAL_HEADER, _FRAME_HEADER = 100, 32, 24

_descriptors: dict[int, int] = {}  # by the database's inode
_users = Counter[int]()
_guard = threading.Lock()


class DatabaseReplaced(OSError):
    """Another file has taken the database's place."""


class WalPairing(NamedTuple):
    inode: int
    header: bytes  # the database's, which only a checkpoint of this WAL may change
    salt: bytes  # the WAL's, which changes whenever it starts again


class SqliteFile:
    """A connection for reading and one for writing, to the file that is at `path` now."""

    def __init__(self, path: Path, create: bool) -> None:
        self._path, self._real = path, path.resolve()
        self._wal_path, self._shm_path, self._lock_path = (
            Path(f"{self._real}-{end}") for end in ("wal", "shm", "lock")
        )
        if create:
            self._real.parent.mkdir(parents=True, exist_ok=True)
        with self._locked() as lock, ExitStack() as stack:
            self._discard_foreign_wal(_read_pairing(lock))
            self._inode, self._database = stack.enter_context(_descriptor(self._real, create))
            for file in (self._real, self._wal_path, self._shm_path, self._lock_path):
                make_private(file)  # SQLite gives new WAL files the database's mode
            with suppress(OSError):  # a command that root runs must not lock the service out
                os.fchown(lock.fileno(), os.fstat(self._database).st_uid, -1)
            self.writer, self.reader = (self._connect(seconds, stack) for seconds in (BUSY_SECONDS, 2))
            # Switching to WAL fails at once, without waiting, if another worker is doing the same.
            self.writer.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA user_version"
            )
            self._wal = stack.enter_context(self._wal_path.open("rb")).fileno()
            fcntl.flock(self._wal, fcntl.LOCK_SH)  # shows others that the WAL is in use
            self._pairing = _settled(self._inode, self._database, self._wal)[0]
            _write_pairing(lock, self._pairing)
            self._resources = stack.pop_all()

    def close(self) -> None:
        if not self.is_current():  # the WAL must not be written into the file that is there now
            for connection in (self.writer, self.reader):
                connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            with suppress(OSError, sqlite3.Error):
                if not self._real.exists() or self._real.stat().st_ino != self._inode:
                    self.writer.execute("PRAGMA wal_checkpoint").fetchall()  # a file that was moved aside stays whole
        self._resources.close()

    def is_current(self) -> bool:
        """Whether the file is still the one that was opened. Call it after each commit too, to record a new WAL."""
        try:
            if _look(self._path.stat().st_ino, self._database, self._wal) == self._pairing:
                return True
            with self._locked() as lock:
                recorded = _read_pairing(lock)
                found, explained = _settled(self._inode, self._database, self._wal, recorded)
                if self._path.stat().st_ino != self._inode or not explained:
                    return False
                if found != recorded:
                    _write_pairing(lock, found)
                self._pairing = found
                return True
        except FileNotFoundError, NotADirectoryError:
            return False

    def check(self) -> None:
        if not self.is_current():
            raise DatabaseReplaced("it was replaced just now; try again.")

    def _connect(self, busy_seconds: float, stack: ExitStack) -> sqlite3.Connection:
        uri = f"{self._real.as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, uri=True, timeout=busy_seconds, isolation_level=None, check_same_thread=False)
        stack.callback(connection.close)
        return connection

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        with os.fdopen(os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock

    def _discard_foreign_wal(self, recorded: WalPairing | None) -> None:
        if not self._wal_path.exists() or (recorded is None and self._real.exists()):
            return
        with suppress(FileNotFoundError), self._wal_path.open("rb") as wal:
            in_use = _is_locked(wal)
            with _descriptor(self._real, create=False) as (inode, database):
                found, explained = _settled(inode, database, wal.fileno(), recorded)
                moved_in = recorded is not None and inode != recorded.inode
                if explained and not (moved_in and in_use):
                    return
                if not _is_whole(found.header, size := os.fstat(database).st_size) and (size or in_use):
                    raise DatabaseReplaced(
                        "it is incomplete; wait until it has been copied, or move a whole file into place."
                    )
            if in_use and not moved_in:
                # It was overwritten. A new inode tells every worker, and parts it from their connections.
                with replacing(self._real) as draft:
                    draft.touch(0o600)
                    shutil.copyfile(self._real, draft)
                    with suppress(OSError):
                        os.chown(draft, self._real.stat().st_uid, -1)
        self._shm_path.unlink(missing_ok=True)
        self._wal_path.unlink(missing_ok=True)


@contextmanager
def _descriptor(path: Path, create: bool) -> Iterator[tuple[int, int]]:
    """The database's inode and a descriptor, which is shared: closing any drops all of this process's POSIX locks."""
    with _guard:
        if not path.exists() or (inode := path.stat().st_ino) not in _descriptors:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT * create, 0o600)
            _descriptors[inode := os.fstat(descriptor).st_ino] = descriptor
        _users[inode] += 1
    try:
        yield inode, _descriptors[inode]
    finally:
        with _guard:
            _users[inode] -= 1
            if not _users[inode]:
                del _users[inode]
                os.close(_descriptors.pop(inode))


def _is_locked(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _is_whole(header: bytes, size: int) -> bool:
    page_size, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    return header.startswith(b"SQLite format 3\0") and size >= pages * (65536 if page_size == 1 else page_size)


def _read_pairing(lock: BinaryIO) -> WalPairing | None:
    try:
        return msgspec.json.decode(lock.read(), type=WalPairing)
    except msgspec.DecodeError:
        return None


def _write_pairing(lock: BinaryIO, pairing: WalPairing) -> None:
    os.pwrite(lock.fileno(), msgspec.json.encode(pairing).ljust(256), 0)  # in place, so that a full disk allows it


def _look(inode: int, database: int, wal: int) -> WalPairing:
    return WalPairing(inode, os.pread(database, _HEADER, 0), os.pread(wal, 8, 16))


def _settled(inode: int, database: int, wal: int, recorded: WalPairing | None = None) -> tuple[WalPairing, bool]:
    """The pairing, read while no checkpoint changed it, and whether SQLite itself can have made it from `recorded`."""
    while True:
        found = _look(inode, database, wal)
        explained = (
            recorded is None
            or not found.salt
            or found.salt != recorded.salt
            or found.header == recorded.header
            or found.header in _headers_in(wal, found.salt)
        )
        if _look(inode, database, wal) == found:
            return found, explained


def _headers_in(wal: int, salt: bytes) -> Iterator[bytes]:
    """The versions of the database's header that the WAL holds, newest first."""
    frame_size = _FRAME_HEADER + int.from_bytes(os.pread(wal, 4, 8))
    for offset in reversed(range(_WAL_HEADER, os.fstat(wal).st_size, frame_size)):
        frame = os.pread(wal, _FRAME_HEADER + _HEADER, offset)
        if int.from_bytes(frame[:4]) == 1 and frame[8:16] == salt:
            yield frame[_FRAME_HEADER:]
