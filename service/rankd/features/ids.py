"""FeatureID: the one mapping from a raw value to the 64-bit key of its embedding."""

import re
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from xxhash import xxh3_64_intdigest

MISSING_ID = 0
MAX_ID_LENGTH = 256

_MISSING = "", "NaN", "nan", "null", "NULL"
_SPELLINGS = dict.fromkeys(_MISSING) | {
    "".join(letters): word for word in ("true", "false") for letters in product(*zip(word, word.upper(), strict=True))
}
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)\.0+|-(0)\.0+")
_ROUNDED = re.compile(r"[1-9]\.[0-9]+[eE]\+(1[1-9]|[2-9][0-9])")  # how a spreadsheet saves a long id
_EXACT_FLOATS = 2.0**53
_LOST_DIGITS = "a float this large has lost digits; give it as an integer or as text"


def is_missing(value: object) -> bool:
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
    """Most are texts that stay as they are, which is far quicker to tell of many at once."""
    try:
        texts = list(map(str.strip, values))
        if "." not in "".join(texts) and _SPELLINGS.keys().isdisjoint(texts):
            return texts
    except TypeError:
        pass
    return list(map(canonical, values))


def feature_ids(namespaces: Iterable[str], values: Sequence[object]) -> list[int]:
    """For each value, xxh3-64 of `namespace 0x1F text`, or MISSING_ID."""
    pairs = zip(namespaces, _canonicals(values), strict=False)
    return [xxh3_64_intdigest(f"{namespace}\x1f{text}".encode()) if text else MISSING_ID for namespace, text in pairs]


def feature_id(namespace: str, value: object) -> int:
    return feature_ids([namespace], [value])[0]


def record_key(value: object) -> str | None:
    """The key of a user or an item in the store, or None if there is no id."""
    key = canonical(value)
    if key is not None and len(key) > MAX_ID_LENGTH:
        raise ValueError(f"an id has at most {MAX_ID_LENGTH} characters")
    if key is not None and "\0" in key:
        raise ValueError("an id cannot hold a NUL character")
    return key


def record_keys(values: Sequence[object]) -> list[str] | None:
    """None unless all are ids; `record_key` then tells what is wrong with which."""
    try:
        keys: Any = _canonicals(values)
        return keys if "\0" not in "".join(keys) and max(map(len, keys), default=0) <= MAX_ID_LENGTH else None
    except ValueError, TypeError:
        return None
