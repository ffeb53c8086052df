"""What the config says that a table's columns mean: the events' ids, times and labels, and the catalogues' keys."""

from dataclasses import dataclass

import polars as pl

from rankd.errors import RankdError
from rankd.features.schema import CLICK, IMPRESSION
from rankd_training.config import Config
from rankd_training.io import columns
from rankd_training.io.files import Table
from rankd_training.io.log_shapes import EVENT_TIME_PREFIX

UPDATED_AT = "updated_at"
EVENTS, VALIDATION, TEST = range(3)  # a row's `part`: it is from data.events, data.validation or data.test

NO_EVENTS = pl.DataFrame(
    schema={
        "user": pl.Categorical,
        "item": pl.Categorical,
        "time": pl.Int64,
        "request": pl.Categorical,
        "type": pl.Categorical,
        "exact": pl.Boolean,
    }
)


@dataclass(frozen=True)
class EventTable:
    """A table of events, and its `roles`: the columns that rankd gives a meaning to, parsed and under fixed names.

    `roles` always has `row`, the row's number. It has those of the following that apply:

    - `part`, `user`, `item`, `time`, `request`, `position` and `weight`.
    - `label`, which is 1 for a click, and `amount`, the main label if that is a regression.
    - `label.<name>` for each auxiliary label.
    - `at.<name>`, the time of that label's event, and `at.`, the time of the click.
    """

    table: Table
    roles: pl.DataFrame

    def __contains__(self, role: str) -> bool:
        return role in self.roles.schema

    def clicks(self) -> pl.DataFrame:
        """Return the events that enter histories: one for each click, and one for each other label over 0.

        The columns are `user`, `item`, `time`, `request`, `type` and `exact`. An event is `exact` if its time is its
        own, and not that of its row.
        """
        found = [NO_EVENTS]
        if all(role in self for role in ("user", "item", "time")):
            for column in self.roles.select(pl.selectors.starts_with("label")).columns:
                name = column.partition(".")[2]  # empty for the main label
                exact = f"at.{name}" in self
                rows = self.roles.filter(pl.col(column) > 0).with_columns(time=f"at.{name}" if exact else "time")
                found.append(_as_events(rows, name or CLICK, exact=exact))
        return pl.concat(found)

    def impressions(self) -> pl.DataFrame:
        """Return an impression for each labelled row that has a user, with the columns of `clicks`."""
        has_roles = all(role in self for role in ("user", "item", "time", "label"))
        return _as_events(self.roles, IMPRESSION, exact=True) if has_roles else NO_EVENTS


def _as_events(rows: pl.DataFrame, event_type: str, *, exact: bool) -> pl.DataFrame:
    request = pl.col("request") if "request" in rows.schema else pl.lit(None, pl.Categorical)
    events = rows.with_columns(exact=exact, request=request, type=pl.lit(event_type, pl.Categorical))
    return events.select(NO_EVENTS.columns).drop_nulls(["user", "item"]).cast(NO_EVENTS.schema)


@dataclass(frozen=True)
class Catalogue:
    """The users' or the items' file, with each row's id. With an `updated_at` column, an id may have many versions."""

    table: Table
    keys: pl.Series
    updated_at: pl.Series | None


def column_names(config: Config) -> set[str]:
    """Return the name of every column that the config may read."""
    data = config.data
    roles = data.user_id, data.item_id, data.timestamp, data.request_id, data.label, data.position, data.weight
    shapes = data.shown, data.clicked, data.event_type, data.users_id, data.items_id
    names = *roles, *shapes, UPDATED_AT, *config.event_columns().values(), *(field.name for field in config.fields)
    return {name for name in names if name}


def read_roles(config: Config, table: Table) -> dict[str, pl.Series]:
    """Read each row's number, and its user, item, request and time where the table has them."""
    roles = {"row": pl.int_range(len(table), dtype=pl.Int32, eager=True)}
    for role, setting in {"user": "user_id", "item": "item_id", "request": "request_id", "time": "timestamp"}.items():
        name = getattr(config.data, setting)
        if name not in table:
            continue
        table.require(name, f"data.{setting}")
        if role == "time":
            roles[role] = columns.times(table, name, hours=True)
        else:
            roles[role] = columns.keys(table, name, pl.Categorical)
        if role in ("item", "time"):
            columns.refuse(table, name, roles[role].is_null(), f"every row needs its {role}")
    return roles


def read_labels(config: Config, table: Table, blank: int | None = None) -> dict[str, pl.Series]:
    """Read the labels that the table has, and the times of their events where reshaping added those.

    An empty auxiliary label is unknown, and becomes null. An empty main label becomes `blank`, or is an error.
    """
    main = config.data.label
    found = _main_label(config, table, main, blank) if main and main in table else {}
    for name, column in config.event_columns().items():
        if column not in table:
            continue
        if name in config.labels and config.labels[name].type == "regression":
            found[f"label.{name}"] = columns.numbers(table, column)
        else:
            found[f"label.{name}"] = columns.labels(table, column, blank=-1).cast(pl.Float64).replace(-1, None)
    for name, label_column in {"": main, **config.event_columns()}.items():
        if label_column and EVENT_TIME_PREFIX + label_column in table:
            found[f"at.{name}"] = table.frame[EVENT_TIME_PREFIX + label_column]
    return found


def _main_label(config: Config, table: Table, column: str, blank: int | None) -> dict[str, pl.Series]:
    """Read the main label, which is an amount, a rating to compare with `data.threshold`, or a flag."""
    data = config.data
    if config.heads[0].regression:
        amount = columns.numbers(table, column).fill_null(pl.Series([blank], dtype=pl.Float64))
        columns.refuse(table, column, amount.is_null(), "every row needs its label")
        return {"amount": amount, "label": (amount > 0).cast(pl.Int8)}
    if data.threshold is not None and not data.event_type:
        label = (columns.numbers(table, column) >= data.threshold).cast(pl.Int8)
        label = label.fill_null(pl.Series([blank], dtype=pl.Int8))
        columns.refuse(table, column, label.is_null(), "every row needs its label")
        return {"label": label}
    return {"label": columns.labels(table, column, blank)}


def read_outcomes(config: Config, table: Table) -> dict[str, pl.Series]:
    """Read the labels, positions and weights of rows to train on. Without a label, every row is a click.

    The table must have rows, and every column that the config names under [data].
    """
    data = config.data
    if not len(table):
        raise RankdError(f"{table.sources[0].path} has no rows.")
    for setting in ("user_id", "item_id", "request_id", "timestamp", "label", "position", "weight"):
        if setting in data.model_fields_set:
            table.require(getattr(data, setting), f"data.{setting}")
    found = {"label": pl.ones(len(table), pl.Int8, eager=True)} | read_labels(config, table)
    for role, name in (("position", data.position), ("weight", data.weight)):
        if name:
            found[role] = columns.numbers(table, name)
            bad = (found[role] < 0).fill_null(role == "weight")  # a position may be empty, but a weight may not
            columns.refuse(table, name, bad, f"a {role} is 0 or more")
    return found


def read_catalogue(table: Table, id_column: str, events_id_column: str) -> Catalogue:
    """Read the ids of the users' or the items' file, and give its id column the name that it has in the events.

    Two rows that have the same id and the same `updated_at` must be equal.
    """
    ids = table.require(id_column, "joining it to the events").alias(events_id_column)
    table = Table(table.frame.drop(id_column, strict=False), table.sources).with_columns(ids)
    keys = columns.keys(table, events_id_column)
    columns.refuse(table, events_id_column, keys.is_null(), "every row needs its id")
    updated_at = columns.times(table, UPDATED_AT) if UPDATED_AT in table else None
    if keys.n_unique() < len(keys):
        version = pl.DataFrame({"key": keys, "at": updated_at}).to_struct()
        conflicts = table.frame.with_columns(keys).to_struct().is_first_distinct() & ~version.is_first_distinct()
        problem = f"an earlier row has this id and other values; keep one, or add {UPDATED_AT}"
        columns.refuse(table, events_id_column, conflicts, problem)
    return Catalogue(table, keys, updated_at)
