"""The trainer's folder of checkpoints and journal files, on a disk or mirrored to S3."""

from pathlib import Path

from rankd.mirror import Mirror, is_remote
from rankd_training.config import Config


class State:
    def __init__(self, config: Config, chosen: Path | None) -> None:
        self._mirror = Mirror(chosen) if chosen and is_remote(chosen) else None
        self.folder = self._mirror.folder if self._mirror else chosen or config.path.parent / ".rankd"

    def pull(self) -> None:
        if self._mirror:
            self._mirror.pull()

    def push(self) -> None:
        if self._mirror:
            self._mirror.push()
