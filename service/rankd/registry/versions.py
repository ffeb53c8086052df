"""The models store: `<root>/<model>/<version>/`, with an optional pin. Every change is one atomic rename."""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import msgspec

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import BrokenBundle, Manifest, read_manifest
from rankd.clock import DAY, HOUR, Clock, system_clock
from rankd.durable import replacing, sync
from rankd.errors import NotFound, RankdError
from rankd.features.times import format_time, parse_time

MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
VERSION = re.compile(r"[0-9]{8}T[0-9]{6}\.[0-9]{3}Z")
_PIN, _WITHDRAWN, _ORDER = "PIN", "withdrawn.json", "order.json"
_WITHDRAWALS_KEPT = 1000

Withdrawn = dict[str, tuple[int, int]]  # versions that were rolled back, each with the stretch of time that made it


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


class ModelRegistry:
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

    def require_models(self) -> list[str]:
        if not (names := self.names()):
            raise NotFound(
                f"{self.root} holds no model; run `rankd train`, name the project with --config, or set RANKD_MODELS."
            )
        return names

    def resolve(self, name: str | None) -> str:
        """The model of that name, or the default one."""
        names = self.require_models()
        if (found := name or default_model(names)) in names:
            return found
        problem = f'no model "{name}"' if name else 'no model called "main"'
        raise NotFound(f"{self.root} has {problem}; name one of: {', '.join(names)}.")

    def versions(self, name: str) -> list[str]:
        """In the order of their publishing. That is the order of their names, unless a clock was wrong."""
        found = _folders(self.root / name, VERSION)
        listed = [version for version in self._listed_first(name) if version in found]
        return listed + [version for version in found if version not in listed]

    def _listed_first(self, name: str) -> list[str]:
        return self.read_note(f"{name}/{_ORDER}", list[str]) or []

    def path(self, name: str, version: str) -> Path:
        if version not in (versions := self.versions(name)):
            raise NotFound(f'Model "{name}" has no version "{version}"; it has: {", ".join(versions)}.')
        return self.root / name / version

    def pinned(self, name: str) -> str | None:
        return None if (pin := self.note(f"{name}/{_PIN}")) is None else pin.decode(errors="replace").strip()

    def withdrawn(self, name: str) -> Withdrawn:
        return self.read_note(f"{name}/{_WITHDRAWN}", Withdrawn) or {}

    def not_withdrawn(self, name: str) -> list[str]:
        """The versions that were not rolled back, oldest first."""
        withdrawn = self.withdrawn(name)
        return [version for version in self.versions(name) if version not in withdrawn]

    def preferred(self, name: str) -> list[str]:
        """The versions in the order that workers try them: the pinned one, else the newest, and then backwards.

        Those that were rolled back come last, since any model is better than none.
        """
        versions, pin, withdrawn = self.versions(name), self.pinned(name), self.withdrawn(name)
        versions = versions[: versions.index(pin) + 1] if pin in versions else versions
        return sorted(versions, key=lambda version: version not in withdrawn or version == pin)[::-1]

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
        live, pin, withdrawn = self.live(name), self.pinned(name), self.withdrawn(name)
        for version in self.versions(name):
            row: dict[str, Any] = {"model": name, "version": version, "live": version == live, "pinned": version == pin}
            row["withdrawn"] = version in withdrawn
            try:
                manifest = self._check(name, version)
            except BrokenBundle as error:
                yield row | {"broken": str(error)}
            else:
                auc = manifest.metrics["test"]["all"]["auc"]
                yield row | {"broken": None, "type": manifest.type, "precision": manifest.precision, "auc": auc}

    def pin(self, name: str, version: str) -> None:
        """Pinning a version that was rolled back undoes that rollback."""
        self._check(name, version)
        self.write_note(f"{name}/{_PIN}", f"{version}\n".encode())
        if version in (withdrawn := self.withdrawn(name)):
            versions = self.versions(name)
            for earlier in takewhile(withdrawn.__contains__, versions[versions.index(version) :: -1]):
                del withdrawn[earlier]
            self.write_note(f"{name}/{_WITHDRAWN}", msgspec.json.encode(withdrawn))

    def roll_back(self, name: str) -> str:
        """Pin the newest sound version before the live one, and withdraw all that came after it."""
        live, versions, withdrawn = self.current(name), self.versions(name), self.withdrawn(name)
        for version in reversed(versions[: versions.index(live)]):
            with suppress(BrokenBundle):
                if version not in withdrawn and self._check(name, version):
                    self.withdraw(name, versions[versions.index(version) + 1 :])
                    self.pin(name, version)
                    return version
        raise NotFound(f'Model "{name}" has no sound version before {live}.')

    def withdraw(self, name: str, bad: Sequence[str]) -> None:
        """Workers no longer serve these, and the trainer leaves out the periods that made them."""
        versions, withdrawn = self.versions(name), self.withdrawn(name)
        for version in (version for version in bad if version not in withdrawn):
            earlier = [other for other in versions[: versions.index(version)] if self.manifest(name, other)]
            good = [other for other in earlier if other not in withdrawn]
            own, before, origin = (
                self.manifest(name, other[-1]) if other else None for other in ([version], earlier, good)
            )
            # A version that started from other files than the good one is bad for those, and its periods are sound.
            if own is None or (origin and origin.file_fit != own.file_fit):
                withdrawn[version] = 0, 0
            else:
                withdrawn[version] = before.knows_until if before else 0, own.learned_until or 0
        self.write_note(f"{name}/{_WITHDRAWN}", msgspec.json.encode(dict([*withdrawn.items()][-_WITHDRAWALS_KEPT:])))

    def manifest(self, name: str, version: str) -> Manifest | None:
        """None if it cannot be read."""
        with suppress(BrokenBundle):
            return read_manifest(self.path(name, version))
        return None

    def unpin(self, name: str) -> None:
        self.write_note(f"{name}/{_PIN}", None)

    def prune(self, name: str, keep: int, spare: Collection[str] = ()) -> list[str]:
        """Remove all but the newest `keep` versions, never the live, the pinned or a spare one, and day-old drafts."""
        versions, after_unpin = self.versions(name), self.not_withdrawn(name)[-1:]
        kept = {*versions[-keep:], *after_unpin, *spare, self.live(name), self.pinned(name)}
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
        name, now = draft.parent.name, self._clock()
        versions, listed = self.versions(name), self._listed_first(name)
        latest = max((parse_time(version) for version in versions if version not in listed), default=0)
        if latest > now + HOUR:  # a wrong clock must not date all later versions
            self.write_note(f"{name}/{_ORDER}", msgspec.json.encode(versions))
            latest, listed = 0, versions
        times = (re.sub("[-:]", "", format_time(time)) for time in count(max(now, latest + 1)))
        version = next(version for version in times if version not in listed)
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
