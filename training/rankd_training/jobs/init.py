"""`rankd init`: write a rankd.toml for some files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankd.durable import atomic_write
from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.init.config_text import config_text, data_section
from rankd_training.init.data_settings import propose_data_settings
from rankd_training.init.features import propose_features, propose_history_fields
from rankd_training.io.output import check_output
from rankd_training.samples.data_files import read_log
from rankd_training.samples.schemas import model_schema


def init(
    path: Path, files: Mapping[str, str], given: Mapping[str, Any], *, clicks_only: bool = False, force: bool = False
) -> dict[str, Any]:
    """Write a config to `path`, and return what `rankd init --json` prints.

    `files` and `given` hold the keys of [data] that the user chose. The files are relative to the working directory.
    """
    if path.exists() and not force:
        raise RankdError(f"{path} exists; give --force to replace it, or --config for another name.")
    files = {key: file for key, file in files.items() if file or key == "events"}
    given = {key: value for key, value in given.items() if value is not None}
    check_output(path, kind="config")
    data, why = propose_data_settings(path, files, given, clicks_only=clicks_only)
    section = data_section(data, why)
    log = read_log(Config(path, "\n".join(section)))
    assert log.events is not None
    proposals = list(propose_features(log))
    text = config_text(section, proposals, propose_history_fields(log, proposals))
    model_schema(Config(path, text), "main", log.events.roles.columns)  # this refuses a config that could not train
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")
    return {
        "path": str(path),
        "text": text,
        "data": data,
        "guessed": why,
        "features": [{"name": name, "side": side, **guess.spec} for name, side, guess in proposals if guess.spec],
        "left_out": {name: guess.why for name, _, guess in proposals if not guess.spec},
    }
