"""The replies to writes and look-ups, for the service and its clients."""

from typing import Annotated, Any

import msgspec


class EventsReceipt(msgspec.Struct, omit_defaults=True):
    stored: int
    duplicates: int
    ignored: Annotated[int, msgspec.Meta(description="Events from before their user was deleted.")]
    unread_types: Annotated[list[str], msgspec.Meta(description="Types that no label or history reads.")] = []


class WriteReceipt(msgspec.Struct):
    stored: int
    superseded: int


class Item(msgspec.Struct):
    id: str
    features: dict[str, Any]
    updated_at: str | None


class User(Item):
    history: list[str]
    events: dict[str, list[str]]
