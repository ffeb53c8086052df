"""Parsing one field's raw values into an array. The result depends on the field alone, and on no vocabulary."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rankd.features.ids import MISSING_ID, canonical, feature_id, feature_ids, is_missing
from rankd.features.schema import HASHED_TYPES, Field, FieldType
from rankd.features.times import parse_time

_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"  # Chinese and Japanese
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0eff"  # accents, and scripts whose vowels are no word characters
_TOKEN = re.compile(f"([{_UNSPACED}]+)|(?:[^\\W{_UNSPACED}]|[{_MARKS}])+")
_SEPARATORS = re.compile(r"[|,;]")
_NUMPY_ENTRY = re.compile(r"""'([^']*+)'|"([^"]*+)"|([-0-9.]++)""")
_NUMPY_LIST = re.compile(rf"\[\s*+(?:(?:{_NUMPY_ENTRY.pattern})\s*+)+\]")
_CHARACTERS_PER_TOKEN = 64  # text past max_values times this is not read


class UnreadableValue(ValueError):
    """A value does not fit its field's type. `index` is its place among the values that were parsed."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def parse(field: Field, values: Sequence[object], *, strict: bool = True) -> NDArray[Any]:
    """Parse n values into an array [n, W]. A bad value raises UnreadableValue, or is missing if not `strict`.

    A category, tags or text field gives FeatureIDs, padded with MISSING_ID. A number, time or vector field gives
    floats, which are NaN where the value is missing.
    """
    if field.type == "category":  # most values are of this type, and a tuple for each would cost more than its hash
        with suppress(ValueError):
            return np.array(feature_ids(repeat(field.namespace), values), np.uint64)[:, None]
    read = _READERS[field.type]
    rows: list[Sequence[float]] = []
    for value in values:
        try:
            rows.append(read(field, value))
        except ValueError as error:
            if strict:
                raise UnreadableValue(len(rows), str(error)) from None
            rows.append(())
    hashed = field.type in HASHED_TYPES
    width = max(field.size, 1, max(map(len, rows), default=0))
    blank = [MISSING_ID if hashed else math.nan] * width
    full = [row if len(row) == width else [*row, *blank[len(row) :]] for row in rows]
    return np.array(full, np.uint64 if hashed else np.float64).reshape(len(rows), width)


def tokens(text: str) -> list[str]:
    """Split text into lower-case words. A script without spaces gives each character and each pair of neighbours."""
    found: list[str] = []
    for match in _TOKEN.finditer(unicodedata.normalize("NFKC", text).casefold()):
        if run := match[1]:
            found += [run[i : i + n] for i in range(len(run)) for n in (1, 2) if i + n <= len(run)]
        else:
            found.append(match[0])
    return found


def _category(field: Field, value: object) -> Sequence[int]:
    return (feature_id(field.namespace, value),)


def _tags(field: Field, value: object) -> Sequence[int]:
    if isinstance(value, str):
        value = _split_tags(value.strip(), field.separator)
    values = value if isinstance(value, list | tuple) else [value]
    ids = dict.fromkeys(feature_ids(repeat(field.namespace), values))
    return [tag for tag in ids if tag != MISSING_ID][: field.max_values]


def _split_tags(text: str, separator: str | None) -> list[Any]:
    if text.startswith("[") and text.endswith("]"):  # a list, as JSON, Python or numpy wrote it to a CSV cell
        try:
            return msgspec.json.decode(text, type=list[str | int | float | bool | None])
        except msgspec.DecodeError:
            if _NUMPY_LIST.fullmatch(text):
                return [quoted or double or bare for quoted, double, bare in _NUMPY_ENTRY.findall(text)]
            if not separator or separator not in text or separator == ",":
                return [tag.strip(" '\"") for tag in text[1:-1].split(",")]
    return text.split(separator) if separator else _SEPARATORS.split(text)


def _text(field: Field, value: object) -> Sequence[int]:
    # `canonical` would refuse "1.5e+12" as an id that has lost digits, but as text it is fine.
    text = value if isinstance(value, str) and "e+" in value.lower() else canonical(value) or ""
    words = tokens(text[: field.max_values * _CHARACTERS_PER_TOKEN])
    ids = feature_ids(repeat(field.namespace), words[: field.max_values])
    return [token for token in ids if token != MISSING_ID]


def _finite(value: Any) -> float:
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        raise ValueError("expected a number") from None
    if not math.isfinite(number):
        raise ValueError("expected a finite number")
    return number


def _number(field: Field, value: object) -> Sequence[float]:
    return () if is_missing(value) else (_finite(value),)


def _time(field: Field, value: object) -> Sequence[float]:
    return () if is_missing(value) else (parse_time(value),)


def _vector(field: Field, value: object) -> Sequence[float]:
    if is_missing(value):
        return ()
    if isinstance(value, str):
        value = _SEPARATORS.sub(" ", value.strip(" []()").replace(field.separator or " ", " ")).split()
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list of numbers")
    if value and field.size and len(value) != field.size:
        raise ValueError(f"expected {field.size} numbers, not {len(value)}")
    return () if all(map(is_missing, value)) else [_finite(entry) for entry in value]


_READERS: dict[FieldType, Callable[[Field, object], Sequence[float]]] = {
    "category": _category,
    "tags": _tags,
    "text": _text,
    "number": _number,
    "time": _time,
    "vector": _vector,
}
