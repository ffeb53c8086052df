"""Which columns of the events are the ids, the time and the label, and what shape the log has."""

import math
import re
from typing import Any

import polars as pl

from rankd.errors import RankdError, suggest
from rankd_training.init.headers import LABELLED_LIST, share
from rankd_training.init.types import DATE, is_time
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text
from rankd_training.io.leaks import words


def _ids(owners: str) -> list[str]:
    return [f"{owner}{end}" for owner in owners.split() for end in ("_id", "id")]


NAMES = {  # for each key of [data], likeliest first
    "user_id": [*_ids("user customer visitor member reader viewer"), "user", "uid", "customer"],
    "item_id": [
        *_ids("item product article movie video news ad content doc song track book"),
        "item",
        "iid",
        "sku",
        "asin",
        "product",
    ],
    "request_id": _ids("request impression req search srch query slate"),
    "timestamp": [
        "timestamp",
        "event_time",
        "impression_time",
        "event_timestamp",
        "time",
        "ts",
        "datetime",
        "time_stamp",
        "created_at",
        "hour",
        "date",
    ],
    "position": ["position", "pos", "slot", "rank"],
    "weight": ["sample_weight"],
    "label": ["clicked", "click", "is_click", "is_clicked", "label", "clk", "liked", "y", "target"],
    "event_type": ["event_type", "event", "action", "event_name", "behavior", "behavior_type", "behaviour", "type"],
}
_RATINGS = "rating", "stars", "rate", "overall"
_IMPRESSIONS, _CLICKS = ("impression", "shown", "show", "display", "view"), ("click", "clicked", "view", "pv", "play")
KNOWN = {name for names in NAMES.values() for name in names} | set(_RATINGS) | {"id"}
_SHOWN = re.compile("in_?view|shown|impress|candidates|slate")
_ANOTHER_TIME = re.compile("publish|birth|born|updat|sign_?up|regist|expir|release|click")


def _is_flag(column: pl.Series) -> bool:
    return share(column, r"(?i)^([01]([.,]0+)?|t(rue)?|f(alse)?|y(es)?|no?)$") == 1


class ColumnRoles:
    """`data` holds the keys of [data], and `why` what to say of those that were guessed."""

    def __init__(self, table: Table, given: dict[str, Any], *, clicks_only: bool) -> None:
        self._table, self._columns = table, {words(name): name for name in reversed(table.frame.columns)}
        self.data: dict[str, Any] = dict(given)
        self.why: dict[str, str] = {}
        for key in (key for key in (*NAMES, "shown", "clicked") if key in given and given[key] not in table):
            if words(given[key]) not in self._columns:
                hint = suggest(given[key], table.frame.columns)
                raise RankdError(f'{table.sources[0].path} has no column "{given[key]}"; {hint}')
            self.data[key] = self._columns[words(given[key])]
        if "label" not in given and not clicks_only:
            self._find_lists()
        for key in ("user_id", "item_id", "request_id", "timestamp", "position", "weight"):
            if not (key == "item_id" and "shown" in self.data):
                self._guess(key, next((name for name in self._named(key) if self._suits(key, name)), None))
        self._check_time()
        if not (clicks_only or {"label", "shown"} & self.data.keys()):
            self._find_label()
        if not {"label", "shown", "impression"} & self.data.keys():
            self.data["clicks_only"] = True
            if not clicks_only:
                self.why["clicks_only"] = "there is no label, so every row is a click and negatives are drawn"
        if "label" in self.data:
            self._find_threshold()
            if any(name in self._columns for name in _RATINGS):
                self._guess("label_delay", "0s", "a rating is known the moment it is given")

    def _named(self, key: str) -> list[str]:
        return [name for name in map(self._columns.get, NAMES[key]) if name and name not in self.data.values()]

    def _guess(self, key: str, value: Any, why: str = "by its name") -> None:
        if value is not None and key not in self.data:
            self.data[key], self.why[key] = value, why

    def _suits(self, key: str, name: str) -> bool:
        column = self._table.frame[name]
        if key in ("position", "weight"):
            return share(column, r"^\d[\d.,]*([eE][-+]?\d+)?$") > 0.9
        return key != "timestamp" or name == "timestamp" or share(column, rf"{DATE}|^\d{{8,19}}(\.\d+)?$") > 0.5

    def _check_time(self) -> None:
        """Without its time, a log would be split at random, and have no histories."""
        frame, path = self._table.frame, self._table.sources[0].path
        if "timestamp" not in self.data:
            dated = [c.name for c in frame if is_time(c) and not _ANOTHER_TIME.search(words(c.name))]
            if len(dated) > 1:
                raise RankdError(f"{path}: the events' time may be {' or '.join(dated[:8])}; name it with --timestamp.")
            self._guess("timestamp", next(iter(dated), None), "it is the only time")
        if "timestamp" in self.why and share(frame[day := self.data["timestamp"]], r"^[\d./-]{6,10}$") == 1:
            for column in (c for c in frame if words(c.name) in NAMES["timestamp"] and share(c, r"^\d\d?:\d\d") == 1):
                raise RankdError(
                    f"{path} has the day in {day} and the time of day in {column.name}. Join them in one column, or"
                    " name the day with --timestamp."
                )

    def _find_lists(self) -> None:
        frame = self._table.frame
        clicked = next((c.name for c in frame if "click" in words(c.name) and not _is_flag(c)), None)
        for column in frame:
            listed = column.dtype.is_nested() or (share(column, r"\S[ ,;|]+\S") > 0.5 > share(column, r"\d:\d\d"))
            if listed and share(column, LABELLED_LIST) == 1:
                return self._guess("shown", column.name, "its entries are ids with their labels")
            if "shown" in self.data or (listed and clicked and _SHOWN.search(words(column.name))):
                self._guess("shown", column.name, "a list of ids for each request")
                return self._guess("clicked", clicked)
        return None

    def _find_label(self) -> None:
        frame, path = self._table.frame, self._table.sources[0].path
        if "event_type" not in self.data and (
            plain := [name for name in self._named("label") if _is_flag(frame[name])]
        ):
            return self._guess("label", plain[0])
        typed = [self.data["event_type"]] if "event_type" in self.data else self._named("event_type")
        if any(map(self._find_types, typed)) or "event_type" in self.data:
            return None
        if found := [*self._named("label"), *filter(None, map(self._columns.get, _RATINGS))]:
            return self._guess("label", found[0])
        for name in (name for name in typed if words(name) != "type" and frame[name].n_unique() > 1):
            raise RankdError(
                f"{path}: {name} may be each event's type. Name it with --event-type, and its values with --impression"
                " and --click; or give --label, or --clicks-only."
            )
        flags = [c.name for c in frame if c.n_unique() > 1 and (_is_flag(c) or "click" in words(c.name))]
        if (flags := [name for name in flags if name not in self.data.values()]) or "item_id" not in self.data:
            choices = f" It may be {', '.join(flags[:8])}." if flags else ""
            raise RankdError(
                f"{path}: no column is plainly the label.{choices} Name it with --label; or if every row is a click,"
                " give --clicks-only" + " and --item-id." * ("item_id" not in self.data)
            )
        return None

    def _find_types(self, name: str) -> bool:
        kinds = as_text(self._table.frame[name]).str.strip_chars().str.to_lowercase().drop_nulls().unique().sort()[:200]

        def named(wanted: tuple[str, ...], taken: str | None = None) -> str | None:
            near = (kind for word in wanted for kind in sorted(kinds, key=len) if word in words(kind).split("_"))
            return next((kind for kind in near if kind != taken), None)

        shown = named(_IMPRESSIONS[:-1])
        if not (click := self.data.get("click") or named(_CLICKS[:2] if words(name) == "type" else _CLICKS, shown)):
            return False
        self._guess("event_type", name, f"it holds {', '.join(kinds[:8])}")
        self._guess("impression", named(_IMPRESSIONS, click), "a shown item")
        self._guess("click", click, "what the model ranks for")
        return True

    def _find_threshold(self) -> None:
        try:
            if "threshold" not in self.data:
                columns.labels(self._table, self.data["label"])
        except RankdError as error:
            if words(self.data["label"]) not in _RATINGS:
                raise RankdError(f"{error} For numbers, give --threshold.") from None
            top = float(columns.numbers(self._table, self.data["label"]).max() or 0)  # type: ignore[arg-type]
            self._guess("threshold", math.ceil(top * 0.7), f"of {top:g}; a rating of this or more counts as a click")
