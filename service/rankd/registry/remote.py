"""The model registry on S3-compatible storage, and `open_registry`, which chooses between that and a local folder."""

import time
from pathlib import Path

from rankd.bundles.manifest import MANIFEST
from rankd.clock import Clock, system_clock
from rankd.mirror import S3Mirror, is_s3, project_mirror
from rankd.registry.folder import MODEL_NAME, VERSION, remove_atomically
from rankd.registry.versions import ModelRegistry


def open_registry(
    location: Path, clock: Clock = system_clock, *, refresh: bool = True, project: Path = Path()
) -> ModelRegistry:
    """Open the model registry at a local path or an s3:// URL. The local copy of the latter is kept under `project`."""
    if not is_s3(location):
        return ModelRegistry(location, clock)
    registry = S3Registry(project_mirror(project, location), clock)
    if refresh:
        registry.refresh()
    return registry


class S3Registry(ModelRegistry):
    """A registry on S3, which is read through a local copy.

    S3 has no atomic rename, so a version counts as published once its manifest exists, and that file is uploaded last.
    The local copy has a folder for every version, but a version's files are downloaded only when it is first opened.
    """

    def __init__(self, mirror: S3Mirror, clock: Clock) -> None:
        super().__init__(mirror.folder, clock)
        self._mirror = mirror
        self._keys: list[str] = []
        self._listed_at = 0.0

    def refresh(self, max_age: float = 0) -> None:
        if time.monotonic() >= self._listed_at + max_age:
            self._pull()

    def path(self, name: str, version: str) -> Path:
        if not (super().path(name, version) / MANIFEST).exists():
            self._pull(download=f"{name}/{version}")
        return super().path(name, version)

    def write_metadata(self, name: str, content: bytes | None) -> None:
        if content is None:
            self._mirror.delete([name])
        else:
            self._mirror.put({name: content})
        self.refresh()

    def _pull(self, download: str = "") -> None:
        """Update the metadata files, the list of versions, and the versions that were downloaded before.

        `download` names one more version to fetch, as `<model>/<version>`.
        """

        def wanted(key: str) -> bool:
            is_metadata = key.count("/") < 2
            folder = key.rpartition("/")[0]
            return is_metadata or folder == download or (self.root / folder / MANIFEST).exists()

        with self._mirror.lock:
            self._keys = self._mirror.pull(wanted)
            self._listed_at = time.monotonic()
            remote = _published_versions(self._keys)
            for name, version in remote:
                (self.root / name / version).mkdir(parents=True, exist_ok=True)
            local = {(name, version) for name in self.names() for version in self.versions(name)}
            for name, version in local - remote:
                remove_atomically(self.root / name / version)

    def _add(self, draft: Path, version: str) -> None:
        self._mirror.put({f"{draft.parent.name}/{version}/{path.name}": path for path in draft.iterdir()})
        remove_atomically(draft)  # a trainer that restarts and finds the draft would publish it again
        self.refresh()

    def _remove(self, name: str, version: str) -> None:
        self._mirror.delete(key for key in self._keys if key.startswith(f"{name}/{version}/"))
        self.refresh()


def _published_versions(keys: list[str]) -> set[tuple[str, str]]:
    """Return the model and the version of each manifest among these keys."""
    manifests = (key.split("/") for key in keys if key.endswith(f"/{MANIFEST}") and key.count("/") == 2)
    return {
        (name, version) for name, version, _ in manifests if MODEL_NAME.fullmatch(name) and VERSION.fullmatch(version)
    }
