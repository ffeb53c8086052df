"""The field types and id checks that rank requests, events and record writes share."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from rankd.errors import InvalidRequest
from rankd.features.ids import MAX_ID_LENGTH, record_key, record_keys
from rankd.features.times import parse_time

# Only keys are cached, because ids are too many for pydantic's string cache to gain anything.
STRICT = ConfigDict(extra="forbid", strict=True, cache_strings="keys")

type Many[T] = Annotated[list[T], Field(fail_fast=True)]  # otherwise a million bad entries would make a million errors
Id = str | int | float | bool
Features = dict[str, Any]
Moment = Annotated[int, BeforeValidator(parse_time, json_schema_input_type=str | float)]  # in UTC milliseconds
Name = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)] | int  # the id of a request or an event


def key_at(field: str, value: object) -> str:
    """Return the store's key for a required id. `field` is the JSON path that an error names."""
    if (key := optional_key_at(field, value)) is None:
        raise InvalidRequest(field, "an id is needed, and cannot be empty, null or NaN")
    return key


def keys_at(field: str, values: Sequence[object], first: int = 0) -> list[str]:
    """Return the store's keys for a list of required ids, from the index `first` on."""
    return record_keys(values[first:]) or [key_at(f"{field}[{k}]", values[k]) for k in range(first, len(values))]


def optional_key_at(field: str, value: object) -> str | None:
    """Return the store's key for an id, or None if the id is missing."""
    try:
        return record_key(value)
    except ValueError as error:
        raise InvalidRequest(field, str(error)) from None
