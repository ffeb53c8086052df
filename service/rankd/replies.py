"""The replies to writes and look-ups. The service encodes them, and the clients decode them."""

from typing import Annotated, Any

import msgspec


class EventsReceipt(msgspec.Struct, omit_defaults=True):
    """How many events of a batch were stored, dropped as duplicates, or ignored."""

    stored: int
    duplicates: int
    ignored: Annotated[int, msgspec.Meta(description="Events from before their user was deleted.")]
    unread_types: Annotated[list[str], msgspec.Meta(description="Types that no label or history reads.")] = []


class WriteReceipt(msgspec.Struct):
    """How many writes of a batch were stored, and how many lost to a write with a later `updated_at`."""

    stored: int
    superseded: int


class Item(msgspec.Struct):
    """An item's raw features, as the feature store holds them."""

    id: str
    features: dict[str, Any]
    updated_at: str | None


class User(Item, omit_defaults=True):
    """A user's raw features, click history, and history of each other event type. Histories list the oldest first."""

    history: list[str]
    events: dict[str, list[str]]
    impressions: list[str] = []
