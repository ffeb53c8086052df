"""Training from Python, on data frames."""

from pathlib import Path
from typing import Any

import polars as pl

from rankd.settings import read_settings
from rankd_training.config import Config, DataConfig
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
    """`rankd init`, `train` and `load` on polars or pandas frames, inside `folder`. Returns what `train --json` prints.

    `data` holds keys of [data], such as `label`. A rankd.toml that an earlier call wrote is used as it is, edits too.
    """
    (frames := (folder := Path(folder).resolve()) / ".rankd/frames").mkdir(parents=True, exist_ok=True)
    given = {
        name: frame for name, frame in {"events": events, "items": items, "users": users}.items() if frame is not None
    }
    files, path = {name: str(frames / f"{name}.parquet") for name in given}, folder / "rankd.toml"
    if path.exists():
        config = Config(path)
        for key, value in (files | data).items():
            if (
                value is not None
                and key in DataConfig.model_fields
                and key not in ("label_delay", "label_window")
                and getattr(config.data, key) != value
            ):
                raise config.error(f"data.{key} is not {value!r}; edit or remove the file, or choose another folder.")
    for name, frame in given.items():
        _as_polars(frame).write_parquet(files[name])
    if not path.exists():
        init(path, files, data, clicks_only=clicks_only)
    config, settings = Config(path), read_settings(path, environment=False)
    result = train(config, settings, force=force, load=False)
    Project(config, settings).load()
    return result


def _as_polars(frame: Any) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    frame = frame.reset_index(drop=not any(frame.index.names))  # polars' own conversion needs pyarrow
    columns = {str(name): column.astype(object).where(column.notna(), None) for name, column in frame.items()}
    return pl.DataFrame({name: column.tolist() for name, column in columns.items()}, strict=False)
