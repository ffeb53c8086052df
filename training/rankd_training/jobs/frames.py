"""`rankd_training.train_frames`: training from Python, on polars or pandas data frames."""

from pathlib import Path
from typing import Any

import polars as pl

from rankd.settings import read_settings
from rankd_training.config import Config, DataConfig
from rankd_training.jobs.fill_store import load_project
from rankd_training.jobs.init import init
from rankd_training.jobs.train import train
from rankd_training.online.project import Project


def train_frames(
    events: Any,
    *,
    items: Any = None,
    users: Any = None,
    folder: str | Path = ".",
    clicks_only: bool = False,
    force: bool = False,
    **data: Any,
) -> dict[str, Any]:
    """Run `rankd init`, `train` and `load` on the frames, in `folder`, and return what `train --json` prints.

    `data` holds keys of the config's [data] section, such as `label`. If an earlier call has written a rankd.toml, that
    file is used as it is, with any edits.
    """
    folder = Path(folder).resolve()
    config_path, frames_folder = folder / "rankd.toml", folder / ".rankd/frames"
    frames_folder.mkdir(parents=True, exist_ok=True)
    frames = {"events": events, "items": items, "users": users}
    files = {name: str(frames_folder / f"{name}.parquet") for name, frame in frames.items() if frame is not None}
    if config_path.exists():
        _check_agrees(Config(config_path), files | data)
    for name, file in files.items():
        _as_polars(frames[name]).write_parquet(file)
    if not config_path.exists():
        init(config_path, files, data, clicks_only=clicks_only)
    config, settings = Config(config_path), read_settings(config_path, environment=False)
    result = train(config, settings, force=force, load=False)
    load_project(Project(config, settings))
    return result


def _check_agrees(config: Config, data: dict[str, Any]) -> None:
    """Refuse arguments that the existing config contradicts, since they would be ignored."""
    for key, value in data.items():
        # The config holds these two as parsed durations, which never equal the caller's text.
        comparable = key in DataConfig.model_fields and key not in ("label_delay", "label_window")
        if comparable and value is not None and getattr(config.data, key) != value:
            raise config.error(f"data.{key} is not {value!r}; edit or remove the file, or choose another folder.")


def _as_polars(frame: Any) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    # This converts a pandas frame by hand, because polars' own conversion needs pyarrow.
    frame = frame.reset_index(drop=not any(frame.index.names))
    columns = {str(name): column.astype(object).where(column.notna(), None) for name, column in frame.items()}
    return pl.DataFrame({name: column.tolist() for name, column in columns.items()}, strict=False)
