"""The replies to writes and look-ups, for the service and its clients."""

from typing import Annotated, Any

import msgspec


class EventsReceipt(msgspec.Struct):
    stored: int
    duplicates: int
    ignored: Annotated[int, msgspec.Meta(description="Events from before their user was deleted.")]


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
