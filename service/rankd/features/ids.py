"""Ids: the canonical spelling of a raw value, its FeatureID, and its key in the feature store.

A FeatureID is the 64-bit hash under which a value's embedding is kept. `feature_ids` is the one place that makes them.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, cast

from xxhash import xxh3_64_intdigest

MISSING_ID = 0
MAX_ID_LENGTH = 256

_MISSING = "", "NaN", "nan", "null", "NULL"
# The missing values, and "true" and "false" in every mix of cases, each with its canonical spelling.
_SPELLINGS = dict.fromkeys(_MISSING) | {
    "".join(letters): word for word in ("true", "false") for letters in product(*zip(word, word.upper(), strict=True))
}
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)\.0+|-(0)\.0+")
_ROUNDED = re.compile(r"[1-9]\.[0-9]+[eE]\+(1[1-9]|[2-9][0-9])")  # how a spreadsheet saves a long id
_EXACT_FLOATS = 2.0**53
_LOST_DIGITS = "a float this large has lost digits; give it as an integer or as text"


def is_missing(value: object) -> bool:
    """Whether a raw value stands for no value: None, NaN, blank text, or text such as "null"."""
    return value is None or value != value or (isinstance(value, str) and value.strip() in _MISSING)


def canonical(value: object) -> str | None:
    """The one spelling of a value, or None if it is missing: 42, "42", 42.0 and "42.0" all give "42"."""
    if isinstance(value, str):
        text = value.strip()
        if text in _SPELLINGS:
            return _SPELLINGS[text]
        if "." in text:
            if whole := _WHOLE_NUMBER.fullmatch(text):
                return whole[1] or whole[2]
            if _ROUNDED.fullmatch(text):
                raise ValueError(_LOST_DIGITS)
        return text
    if isinstance(value, int):
        return str(value).lower()
    if value is None or value != value:
        return None
    if isinstance(value, float):
        if abs(value) >= _EXACT_FLOATS:
            raise ValueError(_LOST_DIGITS)
        return str(int(value)) if value.is_integer() else repr(value)
    raise ValueError("expected one value: text, a number or a boolean")


def _canonicals(values: Sequence[Any]) -> Sequence[str | None]:
    """`canonical` for many values. Most are text that needs no change, which is far quicker to check all at once."""
    try:
        texts = list(map(str.strip, values))
        if "." not in "".join(texts) and _SPELLINGS.keys().isdisjoint(texts):
            return texts
    except TypeError:  # some are not text
        pass
    return list(map(canonical, values))


def feature_ids(namespaces: Iterable[str], values: Sequence[object]) -> list[int]:
    """Each value's FeatureID: xxh3-64 of its namespace, 0x1F and its canonical spelling, or MISSING_ID."""
    pairs = zip(namespaces, _canonicals(values), strict=False)
    return [xxh3_64_intdigest(f"{namespace}\x1f{text}".encode()) if text else MISSING_ID for namespace, text in pairs]


def feature_id(namespace: str, value: object) -> int:
    return feature_ids([namespace], [value])[0]


def record_key(value: object) -> str | None:
    """The key of a user or an item in the store, or None if the id is missing. A bad id raises ValueError."""
    key = canonical(value)
    if key is not None:
        _check_key(key, len(key))
    return key


def record_keys(values: Sequence[object]) -> list[str] | None:
    """The keys of many ids, or None if any is missing or bad. `record_key` can then tell which one, and why.

    For text, checking a whole list at once takes about a third of the time of a call for each id. That keeps Python
    work per candidate off the request's path, and shortens the event loop's pause for a large batch of events.
    """
    try:
        keys: Any = _canonicals(values)
        _check_key("".join(keys), max(map(len, keys), default=0))
    except ValueError, TypeError:  # a missing id is None, which cannot be joined
        return None
    return cast(list[str], keys)


def _check_key(characters: str, length: int) -> None:
    if length > MAX_ID_LENGTH:
        raise ValueError(f"an id has at most {MAX_ID_LENGTH} characters")
    if "\0" in characters:
        raise ValueError("an id cannot hold a NUL character")


def first_occurrences(keys: Sequence[str]) -> list[int]:
    """Deduplicate keys: the index at which each distinct key first occurs, in ascending order."""
    first = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))  # an earlier index overwrites a later
    return sorted(first.values())
