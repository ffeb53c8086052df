"""The messages that a backend sends: events, and changes to users and items.

The names and docstrings of the pydantic models appear in the OpenAPI schema.
"""

from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

from rankd.store.journal import JournalEntry
from rankd.validation import STRICT, Features, Id, Many, Moment, Name


class Event(BaseModel):
    """An impression, a click, an `identify` that links an anonymous id to a user, or any other action on items."""

    model_config = STRICT

    type: Annotated[str, Field(min_length=1, max_length=64)]
    user_id: Id | None = None
    item_id: Id | None = None
    item_ids: Many[Id] | None = None
    positions: Many[Annotated[int, Field(ge=0, lt=2**31)]] | None = None
    anonymous_id: Id | None = None
    request_id: Name | None = None
    event_id: Name | None = None
    timestamp: Moment | None = None
    value: FiniteFloat | None = None


class Events(BaseModel):
    """A batch of events."""

    model_config = STRICT

    events: Many[Event]


class Change(BaseModel):
    """New features for one user or item. `updated_at` defaults to the time of arrival."""

    model_config = STRICT

    id: Id
    features: Features = {}
    updated_at: Moment | None = None


class Items(BaseModel):
    """A batch of changes to items."""

    model_config = STRICT

    items: Many[Change]


class Users(BaseModel):
    """A batch of changes to users."""

    model_config = STRICT

    users: Many[Change]


class ValidEvent(NamedTuple):
    """An `Event` that has passed validation: its journal entry, and what else deduplication needs."""

    entry: JournalEntry
    id: str | None = None
    refused_timestamp: int | None = None  # a timestamp too far ahead to use, which still tells this event from others
