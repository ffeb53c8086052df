"""How the model registry is laid out: a folder `<root>/<model>/<version>/` for each bundle, and small metadata files.

Every change is one atomic rename, so a worker never sees half a version.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import msgspec

from rankd.clock import DAY, HOUR, Clock, system_clock
from rankd.durable import atomic_write, fsync
from rankd.errors import NotFound, RankdError
from rankd.features.times import format_time, parse_time

MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
VERSION = re.compile(r"[0-9]{8}T[0-9]{6}\.[0-9]{3}Z")
_ORDER_FILE = "order.json"
_DRAFT_PREFIX = ".draft-"


def check_model_name(name: str) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise RankdError(f'"{name}" cannot name a model: use letters, digits, "_", "." and "-".')


class ModelsFolder:
    """The storage of the model registry: it lists, publishes and removes versions, and keeps the metadata files.

    `ModelRegistry` adds the choice of which version is live.
    """

    def __init__(self, root: Path, clock: Clock = system_clock) -> None:
        self.root = root
        self._clock = clock
        self._published_draft: Path | None = None

    def refresh(self, max_age: float = 0) -> None:
        """Update the local copy of remote storage, if there is one and it is more than `max_age` seconds old."""

    def read_metadata_bytes(self, name: str) -> bytes | None:
        """Return the content of a metadata file, such as `main/PIN`, or None if there is no such file."""
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError, NotADirectoryError:
            return None

    def read_metadata[T](self, name: str, kind: type[T]) -> T | None:
        """Decode a JSON metadata file. Return None if it is missing or unreadable, as a half-copied one would be."""
        try:
            return msgspec.json.decode(self.read_metadata_bytes(name) or b"", type=kind)
        except OSError, ValueError:
            return None

    def write_metadata(self, name: str, content: bytes | None) -> None:
        """Replace a metadata file atomically, or remove it if `content` is None."""
        path = self.root / name
        if content is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)

    def names(self) -> list[str]:
        """Return the names of the models that have at least one version."""
        return [name for name in _subfolders(self.root, MODEL_NAME) if self.versions(name)]

    def versions(self, name: str) -> list[str]:
        """Return a model's versions in publishing order, which is that of their names unless a clock was wrong."""
        found = _subfolders(self.root / name, VERSION)
        recorded = [version for version in self._recorded_order(name) if version in found]
        return recorded + [version for version in found if version not in recorded]

    def path(self, name: str, version: str) -> Path:
        """Return the folder of a version's bundle, or raise NotFound."""
        if version not in (versions := self.versions(name)):
            raise NotFound(f'Model "{name}" has no version "{version}"; it has: {", ".join(versions)}.')
        return self.root / name / version

    @contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """Yield a hidden folder to write a bundle into. It is removed afterwards, unless it was passed to `publish`.

        So a draft stays if publishing it failed, and the next `rankd retrain` finds its name in the checkpoint.
        """
        check_model_name(name)
        folder = _new_draft_path(self.root / name)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            if folder != self._published_draft:
                shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path) -> str:
        """Make a draft the model's newest version, whatever the clock says, and return the version's name."""
        self._published_draft = draft
        self.refresh()
        name, now = draft.parent.name, self._clock()
        versions, recorded = self.versions(name), self._recorded_order(name)
        latest = max((parse_time(version) for version in versions if version not in recorded), default=0)
        if latest > now + HOUR:
            # A wrong clock dated a version in the future. Recording the order lets later versions have true dates.
            self.write_metadata(f"{name}/{_ORDER_FILE}", msgspec.json.encode(versions))
            latest, recorded = 0, versions
        candidates = (re.sub("[-:]", "", format_time(time)) for time in count(max(now, latest + 1)))
        version = next(candidate for candidate in candidates if candidate not in recorded)
        self._add(draft, version)
        return version

    def _recorded_order(self, name: str) -> list[str]:
        """Return the versions that come first, in this order, regardless of their names."""
        return self.read_metadata(f"{name}/{_ORDER_FILE}", list[str]) or []

    def _add(self, draft: Path, version: str) -> None:
        for path in [*draft.iterdir(), draft]:
            fsync(path)
        draft.rename(draft.with_name(version))
        fsync(draft.parent)

    def _remove(self, name: str, version: str) -> None:
        remove_atomically(self.root / name / version)

    def _remove_abandoned_drafts(self, name: str) -> None:
        for draft in (self.root / name).glob(f"{_DRAFT_PREFIX}*"):
            if draft.stat().st_mtime * 1000 < system_clock() - DAY:
                shutil.rmtree(draft)


def remove_atomically(bundle: Path) -> None:
    """Remove a bundle's folder. It is renamed first, so that nobody finds half a bundle under its name."""
    shutil.rmtree(bundle.rename(_new_draft_path(bundle.parent)))


def _new_draft_path(model_folder: Path) -> Path:
    return model_folder / f"{_DRAFT_PREFIX}{secrets.token_hex(4)}"


def _subfolders(parent: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(parent) if pattern.fullmatch(entry.name) and entry.is_dir())
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return []
