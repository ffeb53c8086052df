"""Guessing which columns of the events are the ids, the time and the label, and what shape the log has."""

import math
import re
from itertools import product
from typing import Any

import polars as pl

from rankd.errors import RankdError, suggest
from rankd_training.init.patterns import DATE, LABELLED_LIST, match_rate
from rankd_training.init.types import is_time
from rankd_training.io import columns
from rankd_training.io.files import Table, as_text
from rankd_training.io.names import snake_case


def _ids(owners: str) -> list[str]:
    return [f"{owner}{end}" for owner in owners.split() for end in ("_id", "id")]


_USUAL_NAMES = {  # the column names that each key of [data] usually has, likeliest first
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
_PLAIN_IMPRESSIONS = "impression", "shown", "show", "display"
_PLAIN_CLICKS = "click", "clicked"
_CLICKS = *_PLAIN_CLICKS, "view", "pv", "play"
KNOWN_NAMES = {name for names in _USUAL_NAMES.values() for name in names} | set(_RATINGS) | {"id"}
_SHOWN = re.compile("in_?view|shown|impress|candidates|slate")
_ANOTHER_TIME = re.compile("publish|birth|born|updat|sign_?up|regist|expir|release|click")


def _is_flag(column: pl.Series) -> bool:
    return match_rate(column, r"(?i)^([01]([.,]0+)?|t(rue)?|f(alse)?|y(es)?|no?)$") == 1


def _holds_lists(column: pl.Series) -> bool:
    """Tell whether most cells have several entries. The space between a date and its time of day does not count."""
    return column.dtype.is_nested() or match_rate(column, r"\S[ ,;|]+\S") > 0.5 > match_rate(column, r"\d:\d\d")


class ColumnRoles:
    """Completes the keys of [data] that the user has `given`, by guessing the others from the events' table.

    `data` holds all the keys, and `why` holds the reason for each guess. Where a guess would be unsafe, it raises an
    error that names the option to give.
    """

    def __init__(self, table: Table, given: dict[str, Any], *, clicks_only: bool) -> None:
        self._table = table
        self._path = table.sources[0].path
        self._columns = {snake_case(name): name for name in reversed(table.frame.columns)}  # the first namesake wins
        self.data: dict[str, Any] = dict(given)
        self.why: dict[str, str] = {}
        self._match_given_columns()
        if "label" not in given and not clicks_only:
            self._find_lists()
        for key in ("user_id", "item_id", "request_id", "timestamp", "position", "weight"):
            if not (key == "item_id" and "shown" in self.data):
                self._guess(key, next((name for name in self._candidates(key) if self._suits(key, name)), None))
        self._find_time()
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

    def _match_given_columns(self) -> None:
        """Spell each column that the user named as the file does, and refuse one that the file lacks."""
        for key in (*_USUAL_NAMES, "shown", "clicked"):
            name = self.data.get(key)
            if name is None or name in self._table:
                continue
            if snake_case(name) not in self._columns:
                raise RankdError(f'{self._path} has no column "{name}"; {suggest(name, self._table.frame.columns)}')
            self.data[key] = self._columns[snake_case(name)]

    def _candidates(self, key: str) -> list[str]:
        """List the columns that have a usual name for this key and no other role yet, likeliest first."""
        return [name for name in map(self._columns.get, _USUAL_NAMES[key]) if name and name not in self.data.values()]

    def _guess(self, key: str, value: Any, why: str = "by its name") -> None:
        """Set a key, unless the value is None or the key is set already."""
        if value is not None and key not in self.data:
            self.data[key] = value
            self.why[key] = why

    def _suits(self, key: str, name: str) -> bool:
        """Tell whether a column's values suit the role that its name suggests."""
        column = self._table.frame[name]
        if key in ("position", "weight"):
            return match_rate(column, r"^\d[\d.,]*([eE][-+]?\d+)?$") > 0.9
        return key != "timestamp" or name == "timestamp" or match_rate(column, rf"{DATE}|^\d{{8,19}}(\.\d+)?$") > 0.5

    def _find_time(self) -> None:
        """Find the events' time by its values if no name told, and refuse a time that is split over two columns.

        It is worth the search, since a log without its time would be split at random and have no histories.
        """
        frame = self._table.frame
        if "timestamp" not in self.data:
            dated = [c.name for c in frame if is_time(c) and not _ANOTHER_TIME.search(snake_case(c.name))]
            if len(dated) > 1:
                choices = " or ".join(dated[:8])
                raise RankdError(f"{self._path}: the events' time may be {choices}; name it with --timestamp.")
            self._guess("timestamp", next(iter(dated), None), "it is the only time")
        if "timestamp" not in self.why:
            return
        day = self.data["timestamp"]
        if match_rate(frame[day], r"^[\d./-]{6,10}$") == 1:
            for column in frame:
                if snake_case(column.name) in _USUAL_NAMES["timestamp"] and match_rate(column, r"^\d\d?:\d\d") == 1:
                    raise RankdError(
                        f"{self._path} has the day in {day} and the time of day in {column.name}. Join them in one"
                        " column, or name the day with --timestamp."
                    )

    def _find_lists(self) -> None:
        """Recognise a log that has one row for each request, with its shown items in a list."""
        frame = self._table.frame
        clicked = next((c.name for c in frame if "click" in snake_case(c.name) and not _is_flag(c)), None)
        for column in frame:
            is_list = _holds_lists(column)
            if is_list and match_rate(column, LABELLED_LIST) == 1:
                self._guess("shown", column.name, "its entries are ids with their labels")
                return
            if "shown" in self.data or (is_list and clicked and _SHOWN.search(snake_case(column.name))):
                self._guess("shown", column.name, "a list of ids for each request")
                self._guess("clicked", clicked)
                return

    def _find_label(self) -> None:
        """Look for a flag with a label's name, then a column of event types, and then any label or rating."""
        frame = self._table.frame
        if "event_type" in self.data:
            self._find_event_types(self.data["event_type"])
            return
        if flags := [name for name in self._candidates("label") if _is_flag(frame[name])]:
            self._guess("label", flags[0])
            return
        type_columns = self._candidates("event_type")
        if any(map(self._find_event_types, type_columns)):
            return
        if found := [*self._candidates("label"), *filter(None, map(self._columns.get, _RATINGS))]:
            self._guess("label", found[0])
            return
        self._refuse_if_label_is_unclear(type_columns)

    def _refuse_if_label_is_unclear(self, type_columns: list[str]) -> None:
        """Ask the user before taking every row for a click, if a column may be the label or no item id was found."""
        frame = self._table.frame
        for name in type_columns:
            if snake_case(name) != "type" and frame[name].n_unique() > 1:
                raise RankdError(
                    f"{self._path}: {name} may be each event's type. Name it with --event-type, and its values with"
                    " --impression and --click; or give --label, or --clicks-only."
                )
        flags = [c.name for c in frame if c.n_unique() > 1 and (_is_flag(c) or "click" in snake_case(c.name))]
        flags = [name for name in flags if name not in self.data.values()]
        if flags or "item_id" not in self.data:
            choices = f" It may be {', '.join(flags[:8])}." if flags else ""
            options = "--clicks-only" if "item_id" in self.data else "--clicks-only and --item-id"
            raise RankdError(
                f"{self._path}: no column is plainly the label.{choices} Name it with --label; or if every row is a"
                f" click, give {options}."
            )

    def _find_event_types(self, name: str) -> bool:
        """Take a column for the events' types if one of its values means a click. Return whether it was taken."""
        text = as_text(self._table.frame[name]).str.strip_chars().str.to_lowercase()
        types = text.drop_nulls().unique().sort()[:200]

        def find(words: tuple[str, ...], other_than: str | None = None) -> str | None:
            """Return the shortest type that holds the likeliest of the words."""
            for word, type in product(words, sorted(types, key=len)):
                if word in snake_case(type).split("_") and type != other_than:
                    return str(type)
            return None

        # A "view" is an impression only if another type is the click. A column named "type" may hold anything, so only
        # the plainest words count there.
        click_words = _PLAIN_CLICKS if snake_case(name) == "type" else _CLICKS
        click = self.data.get("click") or find(click_words, other_than=find(_PLAIN_IMPRESSIONS))
        if not click:
            return False
        self._guess("event_type", name, f"it holds {', '.join(types[:8])}")
        self._guess("impression", find((*_PLAIN_IMPRESSIONS, "view"), other_than=click), "a shown item")
        self._guess("click", click, "what the model ranks for")
        return True

    def _find_threshold(self) -> None:
        """If the label is a rating and not a flag, count 70% of the highest rating or more as a click."""
        if "threshold" in self.data:
            return
        try:
            columns.labels(self._table, self.data["label"])
        except RankdError as error:
            if snake_case(self.data["label"]) not in _RATINGS:
                raise RankdError(f"{error} For numbers, give --threshold.") from None
            top = float(columns.numbers(self._table, self.data["label"]).max() or 0)  # type: ignore[arg-type]
            self._guess("threshold", math.ceil(top * 0.7), f"of {top:g}; a rating of this or more counts as a click")
