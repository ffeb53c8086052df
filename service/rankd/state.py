"""The trainer's folder of checkpoints and journal files, on a disk or mirrored to S3."""

from collections.abc import Callable
from pathlib import Path

from rankd.durable import private_folder
from rankd.mirror import is_remote
from rankd.registry.remote import mirror_in


class StateFolder:
    def __init__(self, project: Path, location: Path) -> None:
        """`project` is the config's folder."""
        self._mirror = mirror_in(project, location) if is_remote(location) else None
        self.folder = private_folder(self._mirror.folder) if self._mirror else (project / location).resolve()
        self.name = self._mirror.url if self._mirror else str(self.folder)

    def pull(self, wanted: Callable[[str], bool] = lambda _: True) -> None:
        if self._mirror:
            self._mirror.pull(wanted)

    def push(self) -> None:
        if self._mirror:
            self._mirror.push()
