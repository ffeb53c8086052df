"""What each type of event means. The trainer announces the config's names in the store, and the workers read them.

The store's journal keeps an event's type as it was sent. Histories, counters and the journal's files hold its role:
`impression`, `click` for the main label, an auxiliary label's name, or else the type itself.
"""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec.structs import replace

from rankd.features.schema import CLICK, IMPRESSION
from rankd.store.backend import CompareAndSwap
from rankd.store.journal import ITEMS

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

IDENTIFY = "identify"
BELOW_THRESHOLD = "below_threshold"  # the role of a click whose value is too low to count as one
ANNOUNCEMENT_KEY = "event_types"


class EventTypes(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """The config's names for event types, which map each type to its role.

    The words `impression` and `click` keep their usual meaning until a sender is seen to use the config's own names.
    """

    impression: str = IMPRESSION
    click: str = CLICK
    labels: dict[str, str] = {}  # from an event type to its auxiliary label, where the two are spelled differently
    threshold: float | None = None  # the lowest value at which a click counts as one
    in_use: frozenset[str] = frozenset()  # the types in `own` that are being sent

    @property
    def own(self) -> frozenset[str]:
        """The config's types for an impression and a click, unless they are `impression` and `click`."""
        return frozenset({self.impression, self.click} - {IMPRESSION, CLICK})

    def with_types_in_use(self, types: Collection[str]) -> Self:
        """Return a copy in which those of `types` that are the config's own are marked as in use."""
        return replace(self, in_use=self.in_use | self.own.intersection(types))

    @cached_property
    def roles(self) -> dict[str, str]:
        """The role of each type whose role differs from its name."""
        roles = {name: role for name, role in self.labels.items() if self.in_use or name not in (IMPRESSION, CLICK)}
        if self.in_use:
            roles.setdefault(CLICK, "other_click")
        if self.impression in self.in_use:
            roles.setdefault(IMPRESSION, "other_impression")
        roles |= {self.impression: IMPRESSION, self.click: CLICK}
        return {name: role for name, role in roles.items() if name != role}

    def role(self, type: str | None, value: float | None = None) -> str:
        """Return an event's role. A click without a value passes the threshold, since its sender has applied it."""
        role = self.roles.get(type or "", type or "")
        if role == CLICK and value is not None and self.threshold is not None and value < self.threshold:
            return BELOW_THRESHOLD
        return role


class EventTypeAnnouncement(msgspec.Struct, frozen=True, omit_defaults=True):
    """What all workers share about event types, through the store."""

    types: EventTypes = EventTypes()
    read: frozenset[str] = frozenset()  # the config's auxiliary labels, and the event types of its histories
    common: frozenset[str] = frozenset()  # the first few unread roles, of which every user may have a history
    impression_histories: bool = True  # The default keeps them from a new site's first event, before any trainer runs.

    def unread(self, types: Collection[str], also_read: Collection[str] = ()) -> list[str]:
        """Return those of the types that no label or history reads."""
        read = {IMPRESSION, CLICK, IDENTIFY, *self.read, *also_read}
        return [type for type in types if self.types.role(type) not in read]


def decode_announcement(raw: bytes | None) -> EventTypeAnnouncement:
    """Decode a stored announcement. A store without one uses the default types."""
    return msgspec.json.decode(raw, type=EventTypeAnnouncement) if raw else EventTypeAnnouncement()


async def read_announcement(store: FeatureStore) -> EventTypeAnnouncement:
    return decode_announcement((await store.backend.read("state", [ANNOUNCEMENT_KEY]))[0])


async def change_announcement(
    store: FeatureStore, change: Callable[[EventTypeAnnouncement], EventTypeAnnouncement]
) -> EventTypeAnnouncement:
    """Apply a change to the stored announcement by compare-and-swap, and return the announcement afterwards."""

    def step(old: bytes | None) -> tuple[CompareAndSwap, int]:
        before = decode_announcement(old)
        new = change(before)
        return CompareAndSwap(ANNOUNCEMENT_KEY, ITEMS, old, msgspec.json.encode(new)), new != before

    await store.update("state", {ANNOUNCEMENT_KEY: step})
    return await read_announcement(store)
