"""The files of a SQLite store. Only their owner can read them, and a backup can replace them while workers run.

SQLite applies whatever write-ahead log (the `-wal` file) lies beside a database, so the old WAL would corrupt a backup
that was put in the database's place. The `-lock` file therefore holds a `WalPairing`, which records the database that
the WAL was written for. A WAL is discarded only on proof that the database is another one. A crash, or a copy of the
whole folder, never causes that.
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

from rankd.durable import atomic_write, make_private

BUSY_SECONDS = 30

# These sizes are in bytes. https://sqlite.org/fileformat2.html describes the headers.
_HEADER, _WAL_HEADER, _FRAME_HEADER = 100, 32, 24

# The process has one descriptor of its own for each database, by inode. `_shared_descriptor` says why.
_descriptors: dict[int, int] = {}
_descriptor_users = Counter[int]()
_descriptors_lock = threading.Lock()


class DatabaseReplaced(OSError):
    """Another file has taken the database's place."""


class WalPairing(NamedTuple):
    """The marks that identify a database file and the WAL that belongs to it."""

    inode: int
    header: bytes  # the database's header, which only a checkpoint of this WAL may change
    salt: bytes  # the WAL's random salt, which changes whenever the WAL starts again


class SqliteFile:
    """A reading and a writing connection to the file that is at `path` when this object is created."""

    def __init__(self, path: Path, create: bool) -> None:
        self._path = path
        self._real_path = path.resolve()
        self._wal_path, self._shm_path, self._lock_path = (
            Path(f"{self._real_path}-{end}") for end in ("wal", "shm", "lock")
        )
        if create:
            self._real_path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked() as lock, ExitStack() as stack:
            self._discard_foreign_wal(_read_pairing(lock))
            self._inode, self._database = stack.enter_context(_shared_descriptor(self._real_path, create))
            for file in (self._real_path, self._wal_path, self._shm_path, self._lock_path):
                make_private(file)  # SQLite gives new WAL files the database's mode
            with suppress(OSError):  # a command that root runs must not lock the service out
                os.fchown(lock.fileno(), os.fstat(self._database).st_uid, -1)
            self.writer = self._connect(BUSY_SECONDS, stack)
            self.reader = self._connect(2, stack)
            # This needs the lock: switching to WAL fails at once, without waiting, if another worker is doing the same.
            self.writer.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA user_version"
            )
            self._wal = stack.enter_context(self._wal_path.open("rb")).fileno()
            fcntl.flock(self._wal, fcntl.LOCK_SH)  # this shows other processes that the WAL is in use
            self._pairing = _verify_pairing(self._inode, self._database, self._wal)[0]
            _write_pairing(lock, self._pairing)
            self._resources = stack.pop_all()

    def close(self) -> None:
        if not self.is_current():  # the WAL must not be written into the file that is there now
            for connection in (self.writer, self.reader):
                connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            with suppress(OSError, sqlite3.Error):
                if not self._real_path.exists() or self._real_path.stat().st_ino != self._inode:
                    self.writer.execute("PRAGMA wal_checkpoint").fetchall()  # a file that was moved aside stays whole
        self._resources.close()

    def is_current(self) -> bool:
        """Say whether the file at the path is still the one that was opened.

        Call this after each commit too, because it also records the pairing when SQLite has started a new WAL.
        """
        try:
            if _current_pairing(self._path.stat().st_ino, self._database, self._wal) == self._pairing:
                return True
            with self._locked() as lock:
                recorded = _read_pairing(lock)
                found, explained = _verify_pairing(self._inode, self._database, self._wal, recorded)
                if self._path.stat().st_ino != self._inode or not explained:
                    return False
                if found != recorded:
                    _write_pairing(lock, found)
                self._pairing = found
                return True
        except FileNotFoundError, NotADirectoryError:
            return False

    def require_current(self) -> None:
        if not self.is_current():
            raise DatabaseReplaced("it was replaced just now; try again.")

    def _connect(self, busy_seconds: float, stack: ExitStack) -> sqlite3.Connection:
        uri = f"{self._real_path.as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, uri=True, timeout=busy_seconds, isolation_level=None, check_same_thread=False)
        stack.callback(connection.close)
        return connection

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """Hold the `-lock` file exclusively, and yield it."""
        with os.fdopen(os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock

    def _discard_foreign_wal(self, recorded: WalPairing | None) -> None:
        """Remove the WAL if the database is gone, or is not the one that the WAL was written for."""
        if not self._wal_path.exists() or (recorded is None and self._real_path.exists()):
            return
        with suppress(FileNotFoundError), self._wal_path.open("rb") as wal:
            in_use = _is_locked(wal)
            with _shared_descriptor(self._real_path, create=False) as (inode, database):
                found, explained = _verify_pairing(inode, database, wal.fileno(), recorded)
                moved_in = recorded is not None and inode != recorded.inode
                if explained and not (moved_in and in_use):
                    return
                if not _is_complete(found.header, size := os.fstat(database).st_size) and (size or in_use):
                    raise DatabaseReplaced(
                        "it is incomplete; wait until it has been copied, or move a whole file into place."
                    )
            if in_use and not moved_in:
                # The file was overwritten in place. Giving it a new inode tells every worker so, and separates it from
                # their open connections.
                with atomic_write(self._real_path) as draft:
                    draft.touch(0o600)
                    shutil.copyfile(self._real_path, draft)
                    with suppress(OSError):
                        os.chown(draft, self._real_path.stat().st_uid, -1)
        self._shm_path.unlink(missing_ok=True)
        self._wal_path.unlink(missing_ok=True)


@contextmanager
def _shared_descriptor(path: Path, create: bool) -> Iterator[tuple[int, int]]:
    """Yield the database's inode and a descriptor for reading it.

    All users in this process share the descriptor, because closing any descriptor of a file drops all of the process's
    POSIX locks on that file, including SQLite's.
    """
    with _descriptors_lock:
        if not path.exists() or (inode := path.stat().st_ino) not in _descriptors:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT * create, 0o600)
            inode = os.fstat(descriptor).st_ino
            _descriptors[inode] = descriptor
        _descriptor_users[inode] += 1
    try:
        yield inode, _descriptors[inode]
    finally:
        with _descriptors_lock:
            _descriptor_users[inode] -= 1
            if not _descriptor_users[inode]:
                del _descriptor_users[inode]
                os.close(_descriptors.pop(inode))


def _is_locked(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _is_complete(header: bytes, size: int) -> bool:
    """Say whether a file of this size holds all the pages that its header counts."""
    page_size, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    return header.startswith(b"SQLite format 3\0") and size >= pages * (65536 if page_size == 1 else page_size)


def _read_pairing(lock: BinaryIO) -> WalPairing | None:
    try:
        return msgspec.json.decode(lock.read(), type=WalPairing)
    except msgspec.DecodeError:
        return None


def _write_pairing(lock: BinaryIO, pairing: WalPairing) -> None:
    # It is written in place and at a fixed length, so that it can be updated on a full disk.
    os.pwrite(lock.fileno(), msgspec.json.encode(pairing).ljust(256), 0)


def _current_pairing(inode: int, database: int, wal: int) -> WalPairing:
    return WalPairing(inode, os.pread(database, _HEADER, 0), os.pread(wal, 8, 16))


def _verify_pairing(inode: int, database: int, wal: int, recorded: WalPairing | None = None) -> tuple[WalPairing, bool]:
    """Return the files' pairing, and whether SQLite's own work can explain how it differs from the `recorded` one.

    If it cannot, something else has overwritten the database. The files are read again until no checkpoint has changed
    them meanwhile.
    """
    while True:
        found = _current_pairing(inode, database, wal)
        explained = (
            recorded is None
            or not found.salt
            or found.salt != recorded.salt
            or found.header == recorded.header
            or found.header in _headers_in(wal, found.salt)
        )
        if _current_pairing(inode, database, wal) == found:
            return found, explained


def _headers_in(wal: int, salt: bytes) -> Iterator[bytes]:
    """Yield the versions of the database's header that the WAL holds, newest first."""
    frame_size = _FRAME_HEADER + int.from_bytes(os.pread(wal, 4, 8))
    for offset in reversed(range(_WAL_HEADER, os.fstat(wal).st_size, frame_size)):
        frame = os.pread(wal, _FRAME_HEADER + _HEADER, offset)
        if int.from_bytes(frame[:4]) == 1 and frame[8:16] == salt:
            yield frame[_FRAME_HEADER:]
