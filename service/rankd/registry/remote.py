"""The models store on S3-compatible storage. A version is there once its manifest is, which is sent last."""

import shutil
import time
from pathlib import Path

from rankd.bundles.manifest import MANIFEST
from rankd.clock import Clock, system_clock
from rankd.mirror import S3Mirror, is_remote
from rankd.registry.versions import MODEL_NAME, VERSION, ModelRegistry


def mirror_in(project: Path, location: Path) -> S3Mirror:
    return S3Mirror(location, project / ".rankd/s3")


def open_registry(
    location: Path, clock: Clock = system_clock, *, refresh: bool = True, project: Path = Path()
) -> ModelRegistry:
    """A local copy of models on S3 is kept inside the `project` folder."""
    store = (
        RemoteRegistry(mirror_in(project, location), clock) if is_remote(location) else ModelRegistry(location, clock)
    )
    if refresh:
        store.refresh()
    return store


class RemoteRegistry(ModelRegistry):
    """The local copy has a folder for each version, which is filled when it is first opened."""

    def __init__(self, mirror: S3Mirror, clock: Clock) -> None:
        super().__init__(mirror.folder, clock)
        self._mirror, self._listed = mirror, 0.0
        self._keys: list[str] = []

    def refresh(self, age: float = 0, fill: str = "") -> None:
        def wanted(key: str) -> bool:
            folder = key.rpartition("/")[0]
            return key.count("/") < 2 or folder == fill or (self.root / folder / MANIFEST).exists()

        if time.monotonic() < self._listed + age:
            return
        with self._mirror.lock:
            self._keys, self._listed = self._mirror.pull(wanted), time.monotonic()
            paths = (key.split("/") for key in self._keys if key.endswith(f"/{MANIFEST}") and key.count("/") == 2)
            found = {(name, v) for name, v, _ in paths if MODEL_NAME.fullmatch(name) and VERSION.fullmatch(v)}
            for name, version in found:
                (self.root / name / version).mkdir(parents=True, exist_ok=True)
            for name, version in {(n, v) for n in self.names() for v in self.versions(n)} - found:
                super()._remove(name, version)

    def path(self, name: str, version: str) -> Path:
        if not (super().path(name, version) / MANIFEST).exists():
            self.refresh(fill=f"{name}/{version}")
        return super().path(name, version)

    def write_note(self, name: str, content: bytes | None) -> None:
        self._mirror.delete([name]) if content is None else self._mirror.put({name: content})
        self.refresh()

    def _add(self, draft: Path, version: str) -> None:
        self._mirror.put({f"{draft.parent.name}/{version}/{path.name}": path for path in draft.iterdir()})
        draft.rename(spent := draft.with_name(f".draft-{version}"))  # or a restart would publish it again
        shutil.rmtree(spent)
        self.refresh()

    def _remove(self, name: str, version: str) -> None:
        self._mirror.delete(key for key in self._keys if key.startswith(f"{name}/{version}/"))
        self.refresh()
