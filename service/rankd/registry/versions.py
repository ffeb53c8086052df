"""Which version of each model is live: the newest by default, and otherwise as pins and rollbacks decide."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import msgspec

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import BrokenBundle, Manifest, read_manifest
from rankd.errors import NotFound
from rankd.registry.folder import ModelsFolder

_PIN_FILE = "PIN"
_WITHDRAWN_FILE = "withdrawn.json"
_MAX_WITHDRAWALS = 1000

# This maps each version that was rolled back to the start and end of the time span whose events it learned.
Withdrawals = dict[str, tuple[int, int]]


def default_model(names: list[str]) -> str | None:
    """Return the model to use when none is named: "main", or else the only one."""
    if "main" in names:
        return "main"
    return names[0] if len(names) == 1 else None


class ModelRegistry(ModelsFolder):
    """The model registry, which RANKD_MODELS names.

    A version can be pinned, which keeps newer ones from being served, or withdrawn, which is what a rollback does to
    the versions that it leaves behind.
    """

    def require_models(self) -> list[str]:
        """Return the models' names, or raise NotFound if there are none."""
        if not (names := self.names()):
            raise NotFound(
                f"{self.root} holds no model; run `rankd train`, name the project with --config, or set RANKD_MODELS."
            )
        return names

    def resolve(self, name: str | None) -> str:
        """Check that the named model exists and return its name. Without a name, return the default model's."""
        names = self.require_models()
        if (found := name or default_model(names)) in names:
            return found
        problem = f'no model "{name}"' if name else 'no model called "main"'
        raise NotFound(f"{self.root} has {problem}; name one of: {', '.join(names)}.")

    def manifest(self, name: str, version: str) -> Manifest | None:
        """Return a version's manifest, or None if it cannot be read."""
        with suppress(BrokenBundle):
            return read_manifest(self.path(name, version))
        return None

    def pinned(self, name: str) -> str | None:
        pin = self.read_metadata_bytes(f"{name}/{_PIN_FILE}")
        return None if pin is None else pin.decode(errors="replace").strip()

    def withdrawn(self, name: str) -> Withdrawals:
        return self.read_metadata(f"{name}/{_WITHDRAWN_FILE}", Withdrawals) or {}

    def not_withdrawn(self, name: str) -> list[str]:
        """Return the versions that were not rolled back, oldest first."""
        withdrawn = self.withdrawn(name)
        return [version for version in self.versions(name) if version not in withdrawn]

    def preferred(self, name: str) -> list[str]:
        """Return the versions in the order in which workers try them: the pinned or else the newest, then older ones.

        Versions that were rolled back come last. They stay in the list because any model is better than none.
        """
        versions, pin, withdrawn = self.versions(name), self.pinned(name), self.withdrawn(name)
        if pin in versions:
            versions = versions[: versions.index(pin) + 1]
        newest_first = versions[::-1]
        return sorted(newest_first, key=lambda version: version in withdrawn and version != pin)

    def open_live(self, name: str) -> Bundle | None:
        """Open the version that a starting worker would serve, which is the first preferred one that is not broken."""
        for version in self.preferred(name):
            with suppress(BrokenBundle):
                return Bundle(self.path(name, version))
        return None

    def live(self, name: str) -> str | None:
        """Return the name of the version that `open_live` opens."""
        return bundle.version if (bundle := self.open_live(name)) else None

    def current(self, name: str) -> str:
        """Return the live version. If all are broken, return the preferred one, so that opening it reports why."""
        return self.live(name) or self.preferred(name)[0]

    def summaries(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield a row of `rankd models list` for each version."""
        live, pin, withdrawn = self.live(name), self.pinned(name), self.withdrawn(name)
        for version in self.versions(name):
            row: dict[str, Any] = {
                "model": name,
                "version": version,
                "live": version == live,
                "pinned": version == pin,
                "withdrawn": version in withdrawn,
            }
            try:
                manifest = self._verify(name, version)
            except BrokenBundle as error:
                yield row | {"broken": str(error)}
            else:
                auc = manifest.metrics["test"]["all"]["auc"]
                yield row | {"broken": None, "type": manifest.type, "precision": manifest.precision, "auc": auc}

    def pin(self, name: str, version: str) -> None:
        """Serve this version until `unpin`. Pinning a version that was rolled back also undoes that rollback."""
        self._verify(name, version)
        self.write_metadata(f"{name}/{_PIN_FILE}", f"{version}\n".encode())
        if version in (withdrawn := self.withdrawn(name)):
            versions = self.versions(name)
            newest_first = reversed(versions[: versions.index(version) + 1])
            for ancestor in takewhile(withdrawn.__contains__, newest_first):
                del withdrawn[ancestor]
            self._write_withdrawn(name, withdrawn)

    def unpin(self, name: str) -> None:
        self.write_metadata(f"{name}/{_PIN_FILE}", None)

    def roll_back(self, name: str) -> str:
        """Pin and return the newest good version before the live one, and withdraw all versions after it."""
        live, versions, withdrawn = self.current(name), self.versions(name), self.withdrawn(name)
        for version in reversed(versions[: versions.index(live)]):
            with suppress(BrokenBundle):
                if version not in withdrawn and self._verify(name, version):
                    self.withdraw(name, versions[versions.index(version) + 1 :])
                    self.pin(name, version)
                    return version
        raise NotFound(f'Model "{name}" has no sound version before {live}.')

    def withdraw(self, name: str, bad: Sequence[str]) -> None:
        """Mark versions as rolled back. Workers stop serving them, and the trainer skips the periods they learned."""
        versions, withdrawn = self.versions(name), self.withdrawn(name)
        for version in bad:
            if version not in withdrawn:
                withdrawn[version] = self._span_to_skip(name, version, versions[: versions.index(version)], withdrawn)
        self._write_withdrawn(name, withdrawn)

    def prune(self, name: str, keep: int, spare: Collection[str] = ()) -> list[str]:
        """Remove all but the newest `keep` versions, and drafts that are over a day old. Return the removed versions.

        It never removes the live or the pinned version, the one that `unpin` would make live, or one in `spare`.
        """
        versions, live_after_unpin = self.versions(name), self.not_withdrawn(name)[-1:]
        kept = {*versions[-keep:], *live_after_unpin, *spare, self.live(name), self.pinned(name)}
        removed = [version for version in versions if version not in kept]
        for version in removed:
            self._remove(name, version)
        self._remove_abandoned_drafts(name)
        return removed

    def _span_to_skip(self, name: str, version: str, earlier: list[str], withdrawn: Withdrawals) -> tuple[int, int]:
        """Return the time span that a bad version learned beyond its predecessor. It is empty if it is not to blame."""
        readable = {other: manifest for other in earlier if (manifest := self.manifest(name, other))}
        previous = next(reversed(readable.values()), None)
        last_good = next((readable[other] for other in reversed(readable) if other not in withdrawn), None)
        own = self.manifest(name, version)
        # If it started from another fit to the files than the good version did, that fit is to blame, not its periods.
        if own is None or (last_good and last_good.file_fit != own.file_fit):
            return 0, 0
        return previous.knows_until if previous else 0, own.learned_until or 0

    def _write_withdrawn(self, name: str, withdrawn: Withdrawals) -> None:
        latest = dict([*withdrawn.items()][-_MAX_WITHDRAWALS:])
        self.write_metadata(f"{name}/{_WITHDRAWN_FILE}", msgspec.json.encode(latest))

    def _verify(self, name: str, version: str) -> Manifest:
        """Open a version as a worker would and return its manifest, or raise BrokenBundle."""
        return Bundle(self.path(name, version)).manifest
