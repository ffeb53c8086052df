"""Which columns become features, and on which side."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from rankd.features.schema import Side
from rankd.store.records import Kind
from rankd_training.init.headers import share
from rankd_training.init.types import TypeGuess, guess_type
from rankd_training.io.data_files import UPDATED_AT, DataFiles
from rankd_training.io.files import Table, as_text
from rankd_training.io.leaks import leak, total_of_outcomes, words
from rankd_training.io.log_shapes import WHEN

_SAMPLE = 200_000  # rows
_PROPENSITY = re.compile(r"propensity|pscore|(^|_)(ips|ipw|prob|probability)(_|$)")
_ROW_NUMBER = re.compile(r"(|id|index|idx|row|row_(id|num|number)|unnamed_0|event_id|index_level_0)")
_REQUEST_SIDE = re.compile(r"(^|_)(user|device|site|app|page|browser|os|hour|weekday|query|country|city)(_|$)")


class FeatureProposal(NamedTuple):
    name: str
    side: Side
    guess: TypeGuess


def propose_features(log: DataFiles) -> Iterator[FeatureProposal]:
    data, events, seen = log.config.data, log.events, set[str]()
    assert events is not None
    roles = data.user_id, data.item_id, data.timestamp, data.request_id, data.label, data.position, data.weight
    used, timed = {*roles, data.event_type, data.shown, data.clicked}, "time" in events
    keys: dict[Kind, str] = {"user": data.user_id, "item": data.item_id}
    for kind, key in keys.items():
        if kind in events:
            yield FeatureProposal(key, kind, TypeGuess({"type": "category"}))
        if not (file := log.catalogues.get(kind)):
            continue
        dates = file.updated_at
        late = timed and dates is not None and not (dates.fill_null(0) < events.roles["time"].median()).any()
        for name in (name for name in file.table.frame.columns if name not in (key, UPDATED_AT)):
            reason = "the events use its name for something else" if name in used else _no_feature(file.table, name)
            if late:
                reason = f"by {UPDATED_AT}, it was not known during most of the log; remove that column if it was"
            reason = reason or (total_of_outcomes(name) if dates is None else None)
            seen |= set() if late else {name}
            yield FeatureProposal(
                name, kind, TypeGuess(None, reason) if reason else guess_type(file.table, name, timed=timed)
            )
    rows, frame = events.roles.head(_SAMPLE), events.table.frame.head(_SAMPLE)
    for name in (name for name in frame.columns if name not in used | seen and not name.startswith(WHEN)):
        side, fixed = _side(rows, frame[name])
        labels = rows["label"] if data.label else None
        reason = _no_feature(events.table, name) or leak(frame[name], labels, by_name=not fixed)
        if side == "candidate" and not data.label:
            reason = reason or "it differs by shown item, and drawn negatives would not have it"
        yield FeatureProposal(
            name, side, TypeGuess(None, reason) if reason else guess_type(events.table, name, timed=timed)
        )


def _no_feature(table: Table, name: str) -> str | None:
    column, named = table.frame[name], words(name)
    if _PROPENSITY.search(named):
        return "it is a propensity, which describes the old ranker and is not known at a request"
    if not name.strip():
        return "it has no name"
    if "session" in named and named.endswith("id"):
        return "a session's id does not come again"
    if named == "history":
        return "rankd makes histories from the clicks"
    if len(column) > 20 and not column.dtype.is_nested():
        steps = as_text(column.head(1000)).cast(pl.Int64, strict=False).diff()[1:]
        if (_ROW_NUMBER.fullmatch(named) and column.n_unique() > 0.9 * len(column)) or steps.eq_missing(1).all():
            return "it numbers the rows"
    return "it holds links" if share(column, "^https?://") > 0.9 else None


def _side(roles: pl.DataFrame, column: pl.Series) -> tuple[Side, bool]:
    """And whether a user or an item always has the same value."""
    rows = roles.with_columns(value=as_text(column).str.to_lowercase().str.strip_chars())

    def constant(*keys: str, among: float = 0.995) -> bool:
        if not all(key in rows.schema for key in keys):
            return False
        groups = (
            rows.drop_nulls(keys)
            .group_by(keys)
            .agg(values=pl.n_unique("value"), rows=pl.len())
            .filter(pl.col("rows") > 1)
        )
        return groups["rows"].sum() > 0.2 * len(rows) and (groups["values"] == 1).sum() >= among * len(groups)

    request = ("request",) if "request" in rows.schema else ("user", "time")
    if "item" not in rows.schema:
        asked = constant(*request) or _REQUEST_SIDE.search(words(column.name))
        return "context" if asked else "item", False
    if constant("item"):
        return "item", True
    if constant("user"):
        return "user", True
    grouped = all(key in rows.schema for key in request) and rows.select(request).n_unique() < 0.8 * len(rows)
    return "candidate" if grouped and not constant(*request, among=0.9) else "context", False
