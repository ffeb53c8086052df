"""Guessing which columns become features, and on which side: user, context, item or candidate."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from rankd.features.schema import Side
from rankd.store.records import RecordKind
from rankd_training.init.patterns import match_rate
from rankd_training.init.types import TypeGuess, guess_type
from rankd_training.io.event_tables import UPDATED_AT, Catalogue, EventTable
from rankd_training.io.files import Table, as_text
from rankd_training.io.leaks import aggregate_leak_reason, leak_reason
from rankd_training.io.log_shapes import EVENT_TIME_PREFIX
from rankd_training.io.names import snake_case
from rankd_training.samples.data_files import DataFiles

_SAMPLE_ROWS = 200_000
_PROPENSITY = re.compile(r"propensity|pscore|(^|_)(ips|ipw|prob|probability)(_|$)")
_ROW_NUMBER = re.compile(r"(|id|index|idx|row|row_(id|num|number)|unnamed_0|event_id|index_level_0)")
_REQUEST_SIDE = re.compile(r"(^|_)(user|device|site|app|page|browser|os|hour|weekday|query|country|city)(_|$)")


class FeatureProposal(NamedTuple):
    """A column, the side that it describes, and either its type or the reason to leave it out."""

    name: str
    side: Side
    guess: TypeGuess


def propose_features(log: DataFiles) -> Iterator[FeatureProposal]:
    """Yield a proposal for each id, each column of the users' and the items' files, and each other event column."""
    data = log.config.data
    events = log.events
    assert events is not None
    roles = data.user_id, data.item_id, data.timestamp, data.request_id, data.label, data.position, data.weight
    reserved = {*roles, data.event_type, data.shown, data.clicked}
    in_catalogues: set[str] = set()
    id_columns: dict[RecordKind, str] = {"user": data.user_id, "item": data.item_id}
    for kind, id_column in id_columns.items():
        if kind in events:
            yield FeatureProposal(id_column, kind, TypeGuess({"type": "category"}))
        if not (file := log.catalogues.get(kind)):
            continue
        too_late = _is_dated_too_late(file, events)
        for name in file.table.frame.columns:
            if name in (id_column, UPDATED_AT):
                continue
            if too_late:
                reason = f"by {UPDATED_AT}, it was not known during most of the log; remove that column if it was"
                yield FeatureProposal(name, kind, TypeGuess(None, reason))
            else:
                in_catalogues.add(name)
                yield FeatureProposal(name, kind, _catalogue_guess(file, name, reserved, timed="time" in events))
    for name in events.table.frame.columns:
        if name not in reserved and name not in in_catalogues and not name.startswith(EVENT_TIME_PREFIX):
            yield _event_proposal(events, name, labelled=bool(data.label))


def propose_history_fields(log: DataFiles, proposals: list[FeatureProposal]) -> list[str]:
    """Choose the item fields that describe a history's entries, or none if the events cannot give a history.

    They are the item's id, and its first list of tags or else its first category, which carries over to new items.
    """
    if not (log.events and all(role in log.events for role in ("user", "item", "time"))):
        return []
    item_id = log.config.data.item_id
    for wanted in ("tags", "category"):
        for name, side, (spec, _) in proposals:
            if side == "item" and name != item_id and spec and spec["type"] == wanted:
                return [item_id, name]
    return [item_id]


def _is_dated_too_late(file: Catalogue, events: EventTable) -> bool:
    """Tell whether, by its `updated_at`, nothing in the file was known during the first half of the events."""
    if "time" not in events or file.updated_at is None:
        return False
    return not (file.updated_at.fill_null(0) < events.roles["time"].median()).any()


def _catalogue_guess(file: Catalogue, name: str, reserved: set[str | None], *, timed: bool) -> TypeGuess:
    """Judge a column of the users' or the items' file."""
    reason = "the events use its name for something else" if name in reserved else _why_no_feature(file.table, name)
    if file.updated_at is None:
        reason = reason or aggregate_leak_reason(name)
    return TypeGuess(None, reason) if reason else guess_type(file.table, name, timed=timed)


def _event_proposal(events: EventTable, name: str, *, labelled: bool) -> FeatureProposal:
    """Judge a column of the events. Its side, and whether it leaks the label, are judged from the first rows."""
    roles = events.roles.head(_SAMPLE_ROWS)
    column = events.table.frame[name].head(_SAMPLE_ROWS)
    side, is_static = _guess_side(roles, column)
    labels = roles["label"] if labelled else None
    reason = _why_no_feature(events.table, name) or leak_reason(column, labels, by_name=not is_static)
    if side == "candidate" and not labelled:
        reason = reason or "it differs by shown item, and drawn negatives would not have it"
    guess = TypeGuess(None, reason) if reason else guess_type(events.table, name, timed="time" in events)
    return FeatureProposal(name, side, guess)


def _why_no_feature(table: Table, name: str) -> str | None:
    """Say why a column is of no use as a feature, whatever its type; or return None."""
    column = table.frame[name]
    plain_name = snake_case(name)
    if _PROPENSITY.search(plain_name):
        return "it is a propensity, which describes the old ranker and is not known at a request"
    if not name.strip():
        return "it has no name"
    if "session" in plain_name and plain_name.endswith("id"):
        return "a session's id does not come again"
    if plain_name == "history":
        return "rankd makes histories from the clicks"
    if len(column) > 20 and not column.dtype.is_nested():
        steps = as_text(column.head(1000)).cast(pl.Int64, strict=False).diff()[1:]
        if (_ROW_NUMBER.fullmatch(plain_name) and column.n_unique() > 0.9 * len(column)) or steps.eq_missing(1).all():
            return "it numbers the rows"
    return "it holds links" if match_rate(column, "^https?://") > 0.9 else None


def _guess_side(roles: pl.DataFrame, column: pl.Series) -> tuple[Side, bool]:
    """Guess a column's side from what its values stay the same within: an item, a user or a request.

    Also return whether it is static, which means that each user or each item always has the same value.
    """
    rows = roles.with_columns(value=as_text(column).str.to_lowercase().str.strip_chars())

    def constant_within(*keys: str, among: float = 0.995) -> bool:
        """Tell whether the share `among` of the groups have one value. Groups of a single row are no evidence."""
        if not all(key in rows.schema for key in keys):
            return False
        groups = rows.drop_nulls(keys).group_by(keys).agg(values=pl.n_unique("value"), rows=pl.len())
        groups = groups.filter(pl.col("rows") > 1)
        return groups["rows"].sum() > 0.2 * len(rows) and (groups["values"] == 1).sum() >= among * len(groups)

    request = ("request",) if "request" in rows.schema else ("user", "time")
    if "item" not in rows.schema:
        of_request = constant_within(*request) or _REQUEST_SIDE.search(snake_case(column.name))
        return "context" if of_request else "item", False
    if constant_within("item"):
        return "item", True
    if constant_within("user"):
        return "user", True
    has_lists = all(key in rows.schema for key in request) and rows.select(request).n_unique() < 0.8 * len(rows)
    return "candidate" if has_lists and not constant_within(*request, among=0.9) else "context", False
