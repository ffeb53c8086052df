"""Writing files so that a crash leaves the old state or the new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DRAFT = ".writing-"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    draft = path.with_name(f"{_DRAFT}{secrets.token_hex(4)}{path.suffix}")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those of a writer that was killed. The caller must be the folder's only writer."""
    for draft in folder.glob(f"{_DRAFT}*"):
        draft.unlink()
