"""Which columns of the events are the ids, the time and the label, and what shape the log has."""

import math
from typing import Any

from rankd.errors import RankdError, suggest
from rankd_training.data import columns
from rankd_training.data.files import Table, as_text
from rankd_training.data.leaks import words
from rankd_training.propose.headers import share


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
_FIRST_LIKELY_TIME = 631_152_000_000  # 1990; an hour of the day is no time


class Roles:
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
        if not (clicks_only or {"label", "shown"} & self.data.keys()):
            self._find_label()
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
        if key == "timestamp" and share(column, r"^\d{1,4}$|^\d\d?:\d\d(:\d\d)?$") < 1:
            return bool(columns.times(self._table, name, hours=True).max() > _FIRST_LIKELY_TIME) or name == "timestamp"  # type: ignore[operator]
        if key in ("position", "weight"):
            return share(column, r"^\d[\d.,]*([eE][-+]?\d+)?$") > 0.9
        return key != "timestamp" or name == "timestamp"

    def _find_lists(self) -> None:
        for name, column in self._table.frame.to_dict().items():
            listed = column.dtype.is_nested() or (share(column, r"\S[ ,;|]+\S") > 0.5 > share(column, r"\d:\d\d"))
            if share(column, r"^\S+-[01]( \S+-[01])*$") == 1 and listed:
                return self._guess("shown", name, "its entries are ids with their labels")
            if listed and any(
                word in words(name) for word in ("inview", "in_view", "shown", "impress", "candidates", "slate")
            ):
                clicked = next((other for other in self._table.frame.columns if "click" in words(other)), None)
                self._guess("shown", clicked and name, "a list of ids for each request")
                return self._guess("clicked", clicked)
        return None

    def _find_label(self) -> None:
        frame, path = self._table.frame, self._table.sources[0].path
        for name in [self.data["event_type"]] if "event_type" in self.data else self._named("event_type"):
            kinds = set(as_text(frame[name]).str.strip_chars().str.to_lowercase().unique())
            if click := next((kind for kind in _CLICKS if kind in kinds), None):
                self._guess("event_type", name, f"it holds {', '.join(sorted(filter(None, kinds))[:8])}")
                self._guess(
                    "impression", next((k for k in _IMPRESSIONS if k in kinds and k != click), None), "a shown item"
                )
                return self._guess("click", click, "what the model ranks for")
        if "event_type" in self.data:
            return None
        if found := [*self._named("label"), *filter(None, map(self._columns.get, _RATINGS))]:
            return self._guess("label", found[0])
        flags = [name for name in frame.columns if share(frame[name], "(?i)^([01]|true|false|yes|no)$") == 1]
        if flags or "item_id" not in self.data:
            choices = f" It may be {', '.join(flags[:8])}." if flags else ""
            raise RankdError(
                f"{path}: no column is plainly the label.{choices} Name it with --label; or if every row is a click,"
                " give --clicks-only" + " and --item-id." * ("item_id" not in self.data)
            )
        return None

    def _find_threshold(self) -> None:
        try:
            if "threshold" not in self.data:
                columns.labels(self._table, self.data["label"])
        except RankdError as error:
            if words(self.data["label"]) not in _RATINGS:
                raise RankdError(f"{error} For numbers, give --threshold.") from None
            top = float(columns.numbers(self._table, self.data["label"]).max() or 0)  # type: ignore[arg-type]
            self._guess("threshold", math.ceil(top * 0.7), f"of {top:g}; a rating of this or more counts as a click")
