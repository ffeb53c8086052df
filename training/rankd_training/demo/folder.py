"""The folder that holds a demo's files: the site's log, its config, its fast clock, its models and its store."""

import shutil
from pathlib import Path

from rankd.clock import system_clock, write_clock
from rankd.errors import RankdError
from rankd_training.demo.simulator import NewsSite

SPEED = 240  # the demo's clock runs this many times as fast as the real one, so an hour takes 15 seconds
_MARKER = ".rankd-demo"  # this file marks the folder as the demo's, and holds the time at which the site's log ends
_MODELS = "models_store"
_STATE = ".rankd"


class DemoFolder:
    """Writes a simulated site into a folder, and finds it there again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "rankd.toml"
        self.clock = path / "clock.json"

    def write_site(self) -> None:
        """Write a site whose log ends now, in place of any earlier one. A folder with other files is refused."""
        if self.path.exists() and any(self.path.iterdir()) and not (self.path / _MARKER).exists():
            raise RankdError(f"{self.path} holds files that are not the demo's; choose another folder with --folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        end = system_clock()
        (self.path / _MARKER).write_text(str(end))
        for stale in (self.path / _STATE, self.path / _MODELS):  # an earlier demo ran on another clock
            if stale.exists():
                shutil.rmtree(stale)
        NewsSite(end).write(self.path)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Set the fast clock to the real time, and let it run from there."""
        write_clock(self.clock, SPEED)

    def site(self) -> NewsSite:
        """Recreate the site that was written here."""
        try:
            return NewsSite(int((self.path / _MARKER).read_text()))
        except OSError, ValueError:
            raise RankdError(f"{self.path} holds no site; write one with `rankd demo --files-only`.") from None

    def environment(self) -> dict[str, str]:
        """Return the settings that keep the service and the trainer inside this folder, and on its clock."""
        folder = self.path.resolve()
        return {
            "RANKD_MODELS": str(folder / _MODELS),
            "RANKD_STORE": str(folder / _STATE / "store.sqlite"),
            "RANKD_STATE": str(folder / _STATE),
            "RANKD_CLOCK": str(folder / self.clock.name),
        }
