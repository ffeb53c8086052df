"""The trainer's state folder (RANKD_STATE), which holds its checkpoints and the journal's files."""

from collections.abc import Callable
from pathlib import Path

from rankd.durable import private_folder
from rankd.mirror import is_s3, project_mirror


class StateFolder:
    """The state as a local folder. If it lives on S3, the folder is a mirror that `pull` and `push` keep in step."""

    def __init__(self, project: Path, location: Path) -> None:
        """`project` is the folder of the config file, and `location` is a path or an s3:// URL."""
        self._mirror = project_mirror(project, location) if is_s3(location) else None
        self.folder = private_folder(self._mirror.folder) if self._mirror else (project / location).resolve()
        self.name = self._mirror.url if self._mirror else str(self.folder)

    def pull(self, wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Download the wanted files that have changed on S3. For a local state this does nothing."""
        if self._mirror:
            self._mirror.pull(wanted)

    def push(self) -> None:
        """Upload the local changes to S3. For a local state this does nothing."""
        if self._mirror:
            self._mirror.push()
