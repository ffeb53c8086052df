"""What each type of event means. The trainer announces the config's names in the store, and the workers read them.

The store's journal keeps the type that the backend sent. Histories, counters and the journal's files hold its role:
`impression`, `click` for the main label, a further label's name, or else the type itself.
"""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec.structs import replace

from rankd.features.schema import CLICK
from rankd.store.backend import CompareAndSwap
from rankd.store.journal import ITEMS

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

IMPRESSION, IDENTIFY = "impression", "identify"
BELOW_THRESHOLD = "below_threshold"  # the role of a click whose value is too low to count as one
KEY = "event_types"


class EventTypes(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """The config's names. `impression` and `click` stand in for them until the backend is seen to use them."""

    impression: str = IMPRESSION
    click: str = CLICK
    labels: dict[str, str] = {}  # the name of each further label whose type is spelled otherwise
    threshold: float | None = None
    in_use: frozenset[str] = frozenset()  # those of `own` that the backend sends

    @property
    def own(self) -> frozenset[str]:
        """The config's types for an impression and a click, where they are not the usual words."""
        return frozenset({self.impression, self.click} - {IMPRESSION, CLICK})

    def having_seen(self, types: Collection[str]) -> Self:
        return replace(self, in_use=self.in_use | self.own.intersection(types))

    @cached_property
    def roles(self) -> dict[str, str]:
        """The role of each type that is not its own role."""
        roles = {name: role for name, role in self.labels.items() if self.in_use or name not in (IMPRESSION, CLICK)}
        if self.in_use:
            roles.setdefault(CLICK, "other_click")
        if self.impression in self.in_use:
            roles.setdefault(IMPRESSION, "other_impression")
        roles |= {self.impression: IMPRESSION, self.click: CLICK}
        return {name: role for name, role in roles.items() if name != role}

    def role(self, type: str | None, value: float | None = None) -> str:
        """A click without a value passes the threshold, since its backend has applied it."""
        role = self.roles.get(type or "", type or "")
        if role == CLICK and value is not None and self.threshold is not None and value < self.threshold:
            return BELOW_THRESHOLD
        return role


class EventTypeAnnouncement(msgspec.Struct, frozen=True, omit_defaults=True):
    types: EventTypes = EventTypes()
    read: frozenset[str] = frozenset()  # the config's further labels and histories
    common: frozenset[str] = frozenset()  # the first few unread types, of which every user may have a history

    def unread(self, types: Collection[str], also_read: Collection[str] = ()) -> list[str]:
        """Those of the types that no label or history reads."""
        read = {IMPRESSION, CLICK, IDENTIFY, *self.read, *also_read}
        return [type for type in types if self.types.role(type) not in read]


def decode_announcement(raw: bytes | None) -> EventTypeAnnouncement:
    return msgspec.json.decode(raw, type=EventTypeAnnouncement) if raw else EventTypeAnnouncement()


async def read_announcement(store: FeatureStore) -> EventTypeAnnouncement:
    return decode_announcement((await store.backend.read("state", [KEY]))[0])


async def change_announcement(
    store: FeatureStore, change: Callable[[EventTypeAnnouncement], EventTypeAnnouncement]
) -> EventTypeAnnouncement:
    """Returns the announcement as it is afterwards."""

    def step(old: bytes | None) -> tuple[CompareAndSwap, int]:
        new = change(before := decode_announcement(old))
        return CompareAndSwap(KEY, ITEMS, old, msgspec.json.encode(new)), new != before

    await store.update("state", {KEY: step})
    return await read_announcement(store)
