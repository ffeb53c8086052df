"""Atomic file writes, which leave the old or the new content after a crash, and file permissions for users' data."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TEMPORARY_PREFIX = ".writing-"
_private_folders: set[Path] = set()


def fsync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(path: Path) -> None:
    """Remove the group's and others' permissions. Links, missing paths and other accounts' files are left alone."""
    with suppress(OSError):
        if (mode := path.lstat().st_mode) & 0o077 and not stat.S_ISLNK(mode):
            path.chmod(mode & 0o700)


def private_folder(path: Path) -> Path:
    """Create a folder that only its owner can read, or make an existing one and all its contents private.

    Use it only for a folder that rankd owns. The folder's parents are left alone. From then on, the files that this
    process writes into it with `atomic_write` are private too.
    """
    path.mkdir(0o700, parents=True, exist_ok=True)
    real = path.resolve()
    make_private(real)
    for inner in real.rglob("*"):
        make_private(inner)
    _private_folders.add(real)
    return path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file is flushed and renamed to `path`."""
    temporary = path.with_name(f"{_TEMPORARY_PREFIX}{secrets.token_hex(4)}{path.suffix}")
    try:
        yield temporary
        if not _private_folders.isdisjoint(temporary.resolve().parents):
            make_private(temporary)
        fsync(temporary)
        temporary.replace(path)
        fsync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def remove_temporary_files(folder: Path) -> None:
    """Remove the temporary files that a killed `atomic_write` left. The caller must be the folder's only writer."""
    for temporary in folder.glob(f"{_TEMPORARY_PREFIX}*"):
        temporary.unlink()
