"""`rankd demo`: a simulated news site, trained on and loaded."""

from pathlib import Path
from typing import Any

import polars as pl

from rankd.clock import system_clock
from rankd.errors import RankdError
from rankd.settings import Settings
from rankd_training.config import Config
from rankd_training.data.simulator import simulate
from rankd_training.jobs.load import load
from rankd_training.jobs.train import train
from rankd_training.progress import Progress

_MARKER = ".rankd-demo"


def write_site(folder: Path) -> Path:
    """Returns its rankd.toml."""
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise RankdError(f"{folder} holds files that are not the demo's; choose another folder with --folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    for stale in folder.glob("store.sqlite*"):  # an earlier demo's clicks are at other times
        stale.unlink()
    simulate(folder, system_clock())
    return folder / "rankd.toml"


def prepare(path: Path, settings: Settings, progress: Progress) -> tuple[dict[str, Any], dict[str, Any]]:
    """Train and load. Returns the training report, and a rank request to try."""
    config = Config(path)
    result = train(config, settings.models, progress=progress)
    load(config, settings.store, progress)
    newest = pl.read_csv(path.with_name("items.csv"))["item_id"].tail(6).to_list()
    unseen = {"id": "just-in", "features": {"section": "sport", "title": "Exclusive: derby coach"}}
    return result, {"user_id": "u7", "context": {"device": "phone"}, "top_k": 5, "candidates": [*newest, unseen]}
