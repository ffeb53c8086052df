"""Writing files so that a crash leaves the old state or the new one, and keeping users' data to its owner."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DRAFT = ".writing-"
_private_folders: set[Path] = set()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(path: Path) -> None:
    """Take away the group's and others' access. A link, or a path that is missing or another account's, is left."""
    with suppress(OSError):
        if (mode := path.lstat().st_mode) & 0o077 and not stat.S_ISLNK(mode):
            path.chmod(mode & 0o700)


def private_folder(path: Path) -> Path:
    """Create a folder that only its owner can read, or tighten it and all that it holds. Its parents are left alone.

    It must be a folder that rankd owns. What `replacing` writes in it from then on is private too.
    """
    path.mkdir(0o700, parents=True, exist_ok=True)
    make_private(real := path.resolve())
    for inner in real.rglob("*"):
        make_private(inner)
    _private_folders.add(real)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    draft = path.with_name(f"{_DRAFT}{secrets.token_hex(4)}{path.suffix}")
    try:
        yield draft
        if not _private_folders.isdisjoint(draft.resolve().parents):
            make_private(draft)
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those of a writer that was killed. The caller must be the folder's only writer."""
    for draft in folder.glob(f"{_DRAFT}*"):
        draft.unlink()
