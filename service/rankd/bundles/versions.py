"""The models store: `<root>/<model>/<version>/`, with an optional pin. Every change is one atomic rename."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import BrokenBundle, Manifest
from rankd.clock import DAY, Clock, system_clock
from rankd.durable import replacing, sync
from rankd.errors import NotFound, RankdError
from rankd.features.times import format_time, parse_time

MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
VERSION = re.compile(r"[0-9]{8}T[0-9]{6}\.[0-9]{3}Z")
_PIN = "PIN"


def default_model(names: list[str]) -> str | None:
    return "main" if "main" in names else names[0] if len(names) == 1 else None


def check_name(name: str) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise RankdError(f'"{name}" cannot name a model: use letters, digits, "_", "." and "-".')


def _folders(parent: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(parent) if pattern.fullmatch(entry.name) and entry.is_dir())
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return []


class ModelsStore:
    def __init__(self, root: Path, clock: Clock = system_clock) -> None:
        self.root, self._clock = root, clock
        self._offered: Path | None = None

    def refresh(self, age: float = 0) -> None:
        """Where the folder is only a copy, bring it up to date if it is this many seconds old."""

    def note(self, name: str) -> bytes | None:
        """A small file beside the versions."""
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError, NotADirectoryError:
            return None

    def read_note[Note](self, name: str, kind: type[Note]) -> Note | None:
        """None also for one that cannot be read: half copied, say."""
        try:
            return msgspec.json.decode(self.note(name) or b"", type=kind)
        except OSError, ValueError:
            return None

    def write_note(self, name: str, content: bytes | None) -> None:
        if content is None:
            return (self.root / name).unlink(missing_ok=True)
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.root / name) as draft:
            draft.write_bytes(content)

    def names(self) -> list[str]:
        return [name for name in _folders(self.root, MODEL_NAME) if self.versions(name)]

    def resolve(self, name: str | None) -> str:
        """The model of that name, or the default one."""
        names = self.names()
        if (found := name or default_model(names)) in names:
            return found
        if not names:
            raise NotFound(f"{self.root} holds no model; run `rankd train`, or set RANKD_MODELS.")
        problem = f'no model "{name}"' if name else 'no model called "main"'
        raise NotFound(f"{self.root} has {problem}; name one of: {', '.join(names)}.")

    def versions(self, name: str) -> list[str]:
        """Oldest first."""
        return _folders(self.root / name, VERSION)

    def path(self, name: str, version: str) -> Path:
        if version not in (versions := self.versions(name)):
            raise NotFound(f'Model "{name}" has no version "{version}"; it has: {", ".join(versions)}.')
        return self.root / name / version

    def pinned(self, name: str) -> str | None:
        return None if (pin := self.note(f"{name}/{_PIN}")) is None else pin.decode(errors="replace").strip()

    def preferred(self, name: str) -> list[str]:
        """The versions in the order that workers try them: the pinned one, else the newest, and then backwards."""
        versions, pin = self.versions(name), self.pinned(name)
        return [version for version in reversed(versions) if pin is None or pin not in versions or version <= pin]

    def open_live(self, name: str) -> Bundle | None:
        """The version that a worker starts with: the first preferred one that opens."""
        for version in self.preferred(name):
            with suppress(BrokenBundle):
                return Bundle(self.path(name, version))
        return None

    def live(self, name: str) -> str | None:
        return bundle.version if (bundle := self.open_live(name)) else None

    def current(self, name: str) -> str:
        """The live version; if none opens, the preferred one, which will say what is wrong when it is opened."""
        return self.live(name) or self.preferred(name)[0]

    def summaries(self, name: str) -> Iterator[dict[str, Any]]:
        live, pin = self.live(name), self.pinned(name)
        for version in self.versions(name):
            row: dict[str, Any] = {"model": name, "version": version, "live": version == live, "pinned": version == pin}
            try:
                manifest = self._check(name, version)
            except BrokenBundle as error:
                yield row | {"broken": str(error)}
            else:
                auc = manifest.metrics["test"]["all"]["auc"]
                yield row | {"broken": None, "type": manifest.type, "precision": manifest.precision, "auc": auc}

    def pin(self, name: str, version: str) -> None:
        self._check(name, version)
        self.write_note(f"{name}/{_PIN}", f"{version}\n".encode())

    def roll_back(self, name: str) -> str:
        """Pin the newest version that opens and is older than the live one."""
        live = self.current(name)
        for version in (version for version in reversed(self.versions(name)) if version < live):
            with suppress(BrokenBundle):
                self.pin(name, version)
                return version
        raise NotFound(f'Model "{name}" has no sound version before {live}.')

    def unpin(self, name: str) -> None:
        self.write_note(f"{name}/{_PIN}", None)

    def prune(self, name: str, keep: int) -> list[str]:
        """Remove all but the newest `keep` versions, never the live or the pinned one, and day-old drafts."""
        versions = self.versions(name)
        kept = {*versions[-keep:], self.live(name), self.pinned(name)}
        removed = [version for version in versions if version not in kept]
        for version in removed:
            self._remove(name, version)
        for draft in (self.root / name).glob(".draft-*"):
            if draft.stat().st_mtime * 1000 < system_clock() - DAY:
                shutil.rmtree(draft)
        return removed

    @contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """A folder that workers do not see. It is removed afterwards, unless it was given to `publish`.

        If that failed, the next `rankd retrain` finds it by its checkpoint.
        """
        check_name(name)
        folder = self.root / name / f".draft-{secrets.token_hex(4)}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            if folder != self._offered:
                shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path) -> str:
        """Make a draft the newest version, whatever the clock says."""
        self._offered = draft
        self.refresh()
        latest = max(map(parse_time, self.versions(draft.parent.name)), default=0)
        version = re.sub("[-:]", "", format_time(max(self._clock(), latest + 1)))
        self._add(draft, version)
        return version

    def _add(self, draft: Path, version: str) -> None:
        for path in [*draft.iterdir(), draft]:
            sync(path)
        draft.rename(draft.with_name(version))
        sync(draft.parent)

    def _remove(self, name: str, version: str) -> None:
        """It is renamed first, so that no worker meets half a bundle."""
        shutil.rmtree((self.root / name / version).rename(self.root / name / f".draft-{version}"))

    def _check(self, name: str, version: str) -> Manifest:
        return Bundle(self.path(name, version)).manifest
