"""Proposing the config's section [data]: which files there are, how they join, and what their columns mean."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.init.config_text import data_section
from rankd_training.init.headers import read_unknown, recognise_event_columns
from rankd_training.init.roles import KNOWN_NAMES, ColumnRoles
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text
from rankd_training.io.names import snake_case
from rankd_training.samples.data_files import read_log

_HELD_OUT_NAMES = {"validation": ("valid", "validation", "val", "dev"), "test": ("test",)}


def propose_data_settings(
    path: Path, files: Mapping[str, str], given: Mapping[str, Any], *, clicks_only: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the keys of [data] for a config at `path`, and the reason for each one that was guessed.

    `files` and `given` hold the keys that the user chose. The files are relative to the working directory.
    """
    encoding = given.get("encoding")
    data: dict[str, Any] = {key: _relative(file, path.parent) for key, file in files.items()}
    why: dict[str, str] = {}
    table, made_up = read_unknown(Path(), files["events"], KNOWN_NAMES, encoding)
    if not len(table):
        raise RankdError(f"{files['events']} has no rows.")
    for key, sibling in _held_out_files(Path(files["events"])).items():
        if key not in data and _columns_of(sibling, encoding) == table.frame.columns:
            data[key] = _relative(sibling, path.parent)
            why[key] = "it lies beside the training file"
    if made_up:
        better = {old: new for old, new in recognise_event_columns(table).items() if old not in given.values()}
        table = table.with_columns(*(table.frame[old].alias(new) for old, new in better.items()))
        table = Table(table.frame.drop(better), table.sources)
        data["columns"] = {"events": [better.get(name, name) for name in made_up]}
        why["columns"] = "there is no header"
    roles = ColumnRoles(table, dict(given), clicks_only=clicks_only)
    data |= roles.data
    why |= roles.why
    # The events are read as training will read them, which gives their ids whatever the log's shape is.
    events_only = {key: value for key, value in data.items() if key not in ("users", "items")}
    events = read_log(Config(path, "\n".join(data_section(events_only, {})))).events
    assert events is not None
    for kind in ("user", "item"):
        if f"{kind}s" not in files:
            continue
        if kind not in events or events.roles[kind].is_null().all():
            raise RankdError(f"No column of the events is plainly the {kind}'s id; name it with --{kind}-id.")
        _add_join_column(kind, files[f"{kind}s"], events.roles[kind].cast(pl.String), data, why)
    return data, why


def _relative(file: str | Path, folder: Path) -> str:
    """Spell a path from the config's folder, unless it is absolute."""
    return str(file) if Path(file).is_absolute() else os.path.relpath(file or ".", folder)


def _held_out_files(events: Path) -> dict[str, Path]:
    """Find files such as valid.csv and test.csv beside a train.csv."""
    found = {}
    if "train" in events.name:
        for key, names in _HELD_OUT_NAMES.items():
            for name in names:
                if (path := events.with_name(events.name.replace("train", name))).is_file():
                    found[key] = path
    return found


def _columns_of(file: Path, encoding: str | None) -> list[str]:
    table, _ = read_unknown(Path(), str(file), KNOWN_NAMES, encoding)
    return table.frame.columns


def _add_join_column(kind: str, file: str, ids: pl.Series, data: dict[str, Any], why: dict[str, str]) -> None:
    """Find the column of the users' or the items' file that holds the events' `ids`, and record it in `data`.

    It is the column that has the same name as in the events, or else the one that holds the most of those ids.
    """
    key = data.get(f"{kind}_id", f"{kind}_id")
    wanted = ids.drop_nulls().unique()
    table, made_up = read_unknown(Path(), file, KNOWN_NAMES | {snake_case(key)}, data.get("encoding"))
    best = next((name for name in table.frame.columns if snake_case(name) == snake_case(key)), None)
    if best is None:
        matches = {column.name: wanted.is_in(columns.trimmed(column).implode()).sum() for column in table.frame}
        best = max(matches, key=matches.__getitem__)
        if not matches[best]:
            raise RankdError(f'No column of {file} holds the {kind} ids of the events, such as "{as_text(wanted)[0]}".')
    if made_up:
        data["columns"] = data.get("columns", {}) | {f"{kind}s": [key if name == best else name for name in made_up]}
        why["columns"] = "there is no header"
    elif best != key:
        data[f"{kind}s_id"] = best
        why[f"{kind}s_id"] = f"it holds the events' {kind} ids"
