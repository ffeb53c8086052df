"""`rankd init`: a rankd.toml from the files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from rankd.durable import replacing
from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.init.config_text import config_text, data_section
from rankd_training.init.features import FeatureProposal, propose_features
from rankd_training.init.headers import name_events, read_unknown
from rankd_training.init.roles import KNOWN, ColumnRoles
from rankd_training.io import columns
from rankd_training.io.data_files import DataFiles, read_log
from rankd_training.io.files import Table, as_text
from rankd_training.io.leaks import words
from rankd_training.samples.schemas import model_schema


def init(
    path: Path, files: Mapping[str, str], given: Mapping[str, Any], *, clicks_only: bool = False, force: bool = False
) -> dict[str, Any]:
    """`files` and `given` are keys of [data]; the files are relative to the working directory.

    Returns what `rankd init --json` prints.
    """
    if path.exists() and not force:
        raise RankdError(f"{path} exists; give --force to replace it, or --config for another name.")
    if not path.parent.is_dir():
        raise RankdError(f"{path}: expected a file in a folder that exists.")
    files = {key: file for key, file in files.items() if file or key == "events"}
    given = {key: value for key, value in given.items() if value is not None}
    why, encoding = {}, given.get("encoding")
    data: dict[str, Any] = {key: _relative(file, path.parent) for key, file in files.items()}
    table, unnamed = read_unknown(Path(), files["events"], KNOWN, encoding)
    if not len(table):
        raise RankdError(f"{files['events']} has no rows.")
    for key, sibling in _held_out(Path(files["events"])).items():
        if (
            key not in data
            and read_unknown(Path(), str(sibling), KNOWN, encoding)[0].frame.columns == table.frame.columns
        ):
            data[key], why[key] = _relative(sibling, path.parent), "it lies beside the training file"
    if unnamed:
        better = {old: new for old, new in name_events(table).items() if old not in given.values()}
        table = table.with_columns(*(table.frame[old].alias(new) for old, new in better.items()))
        table = Table(table.frame.drop(better), table.sources)
        data["columns"], why["columns"] = {"events": [better.get(name, name) for name in unnamed]}, "there is no header"
    roles = ColumnRoles(table, dict(given), clicks_only=clicks_only)
    data, why = data | roles.data, why | roles.why
    alone = {key: value for key, value in data.items() if key not in ("users", "items")}
    events = read_log(Config(path, "\n".join(data_section(alone, {})))).events
    assert events is not None
    for kind in (kind for kind in ("user", "item") if f"{kind}s" in files):
        if kind not in events or events.roles[kind].is_null().all():
            raise RankdError(f"No column of the events is plainly the {kind}'s id; name it with --{kind}-id.")
        _join(kind, files[f"{kind}s"], events.roles[kind].cast(pl.String), data, why)
    log = read_log(Config(path, "\n".join(section := data_section(data, why))))
    proposals = list(propose_features(log))
    text = config_text(section, proposals, _history(log, proposals))
    model_schema(Config(path, text), "main", events.roles.columns)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
    return {
        "path": str(path),
        "text": text,
        "data": data,
        "guessed": why,
        "features": [{"name": name, "side": side, **guess.spec} for name, side, guess in proposals if guess.spec],
        "left_out": {name: guess.why for name, _, guess in proposals if not guess.spec},
    }


def _relative(file: str | Path, folder: Path) -> str:
    return str(file) if Path(file).is_absolute() else os.path.relpath(file or ".", folder)


def _held_out(events: Path) -> dict[str, Path]:
    names = {"validation": ("valid", "validation", "val", "dev"), "test": ("test",)}
    found = {
        key: [events.with_name(events.name.replace("train", name)) for name in names[key]]
        for key in names
        if "train" in events.name
    }
    return {key: path for key, paths in found.items() for path in paths if path.is_file()}


def _join(kind: str, file: str, ids: pl.Series, data: dict[str, Any], why: dict[str, str]) -> None:
    """Find the column of the users' or the items' file that holds the events' ids."""
    key, wanted = data.get(f"{kind}_id", f"{kind}_id"), ids.drop_nulls().unique()
    table, unnamed = read_unknown(Path(), file, KNOWN | {words(key)}, data.get("encoding"))
    known = {name: wanted.is_in(columns.trimmed(table.frame[name]).implode()).sum() for name in table.frame.columns}
    best = next((name for name in known if words(name) == words(key)), None) or max(known, key=known.__getitem__)
    if not known[best] and words(best) != words(key):
        raise RankdError(f'No column of {file} holds the {kind} ids of the events, such as "{as_text(wanted)[0]}".')
    if unnamed:
        data["columns"] = data.get("columns", {}) | {f"{kind}s": [key if name == best else name for name in unnamed]}
        why["columns"] = "there is no header"
    elif best != key:
        data[f"{kind}s_id"], why[f"{kind}s_id"] = best, f"it holds the events' {kind} ids"


def _history(log: DataFiles, proposals: list[FeatureProposal]) -> list[str]:
    """The item's id, and the first list of tags or else category, which carries over to new items."""
    if not (log.events and all(role in log.events for role in ("user", "item", "time"))):
        return []
    id = log.config.data.item_id
    own = [
        (guess.spec["type"], name) for name, side, guess in proposals if side == "item" and guess.spec and name != id
    ]
    return [id, *[name for wanted in ("tags", "category") for kind, name in own if kind == wanted][:1]]
