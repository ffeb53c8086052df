"""FeatureID: the one mapping from a raw value to the 64-bit key of its embedding."""

import re

from xxhash import xxh3_64_intdigest

MISSING_ID = 0
MAX_ID_LENGTH = 256

_SPELLINGS = {"": None, "NaN": None, "nan": None, "null": None, "NULL": None}
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)\.0+|-(0)\.0+")
_ROUNDED = re.compile(r"[1-9]\.[0-9]+[eE]\+(1[1-9]|[2-9][0-9])")  # how a spreadsheet saves a long id
_EXACT_FLOATS = 2.0**53
_LOST_DIGITS = "a float this large has lost digits; give it as an integer or as text"


def is_missing(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and value.strip() in _SPELLINGS)


def canonical(value: object) -> str | None:
    """The one spelling of a value, or None if it is missing: 42, "42", 42.0 and "42.0" all give "42"."""
    if isinstance(value, str):
        text = value.strip()
        if len(text) <= 5:
            if text in _SPELLINGS:
                return None
            if text.lower() in ("true", "false"):
                return text.lower()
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


def feature_id(namespace: str, value: object) -> int:
    """xxh3-64 of `namespace 0x1F text`, or MISSING_ID."""
    text = canonical(value)
    return MISSING_ID if text is None else xxh3_64_intdigest(f"{namespace}\x1f{text}".encode())


def record_key(value: object) -> str | None:
    """The key of a user or an item in the store, or None if there is no id."""
    key = canonical(value)
    if key is not None and len(key) > MAX_ID_LENGTH:
        raise ValueError(f"an id has at most {MAX_ID_LENGTH} characters")
    if key is not None and "\0" in key:
        raise ValueError("an id cannot hold a NUL character")
    return key
