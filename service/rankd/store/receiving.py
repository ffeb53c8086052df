"""Storing the events that a backend sends."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from rankd.features.schema import CLICK
from rankd.slicing import give_way
from rankd.store import events
from rankd.store.backend import CompareAndSwap
from rankd.store.event_types import (
    IDENTIFY,
    IMPRESSION,
    EventTypeAnnouncement,
    EventTypes,
    change_announcement,
    read_announcement,
)
from rankd.store.history import HISTORY_LIFE
from rankd.store.journal import ITEMS
from rankd.store.records import encode
from rankd.store.repeats import FrequencyCap

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

ALIASES = 200  # the latest of each user are remembered
COMMON_TYPES, OWN_TYPES = 16, 16  # unread types with a history: for every user, and further ones for each user
_SLICE_EVENTS, _SLICE_ITEMS = 500, 5000  # in one step of the store, unless a single event has more items
_ANNOUNCEMENT_SECONDS = 1


class StoredEvents(NamedTuple):
    stored: int
    duplicates: int
    deleted: int  # from before their user was deleted


class _Memory:
    """What a process remembers between the batches that it writes to one store."""

    def __init__(self) -> None:
        self.cap, self.announcement, self.fresh_until = FrequencyCap(), EventTypeAnnouncement(), 0.0


_memories: WeakKeyDictionary[FeatureStore, _Memory] = WeakKeyDictionary()


def _memory_of(store: FeatureStore) -> _Memory:
    return _memories.get(store) or _memories.setdefault(store, _Memory())


def unread_types(store: FeatureStore, types: Collection[str], also_read: Collection[str]) -> list[str]:
    """Those of the types, just received, that no label or history reads."""
    return _memory_of(store).announcement.unread(types, also_read)


async def receive(store: FeatureStore, sent: Sequence[events.ValidEvent]) -> StoredEvents:
    """A large batch is stored in slices, between which the worker serves others. A retry completes a broken one."""
    announcement = await _announcement(store, dict.fromkeys(event.entry.type or "" for event in sent))
    stored, deleted, aliases = 0, 0, []
    for number, part in enumerate(slices(sent)):
        if number:
            await give_way()
        kept = await _without_deleted(store, part)
        rules = await _rules(store, announcement, kept)
        steps = {key: partial(events.step, key, own, rules=rules) for key, own in events.scopes(kept).items()}
        stored += await store.update("seen", steps)
        deleted += len(part) - len(kept)
        aliases += [(event.entry.user, event.entry.data) for event in kept if event.entry.type == IDENTIFY]
    for user, alias in dict.fromkeys(aliases):  # on a retry too, in case it broke off
        assert user is not None and alias is not None
        await store.update("alias", {user: partial(_with_alias, user, alias)})
        await _copy_history(store, announcement, alias, user)
    return StoredEvents(stored, len(sent) - deleted - stored, deleted)


def slices(sent: Sequence[events.ValidEvent]) -> Iterator[Sequence[events.ValidEvent]]:
    start = items = 0
    for k, event in enumerate(sent):
        items += len(event.entry.items)
        if k > start and (items > _SLICE_ITEMS or k - start == _SLICE_EVENTS):
            yield sent[start:k]
            start, items = k, len(event.entry.items)
    yield sent[start:]


async def _announcement(store: FeatureStore, types: Collection[str]) -> EventTypeAnnouncement:
    """As it is once these types have been sent. Plain impressions and clicks seldom need a round trip for it."""
    memory = _memory_of(store)
    plain = memory.announcement.types == EventTypes() and {IMPRESSION, CLICK, IDENTIFY}.issuperset(types)
    if not plain or monotonic() > memory.fresh_until:
        memory.announcement = await read_announcement(store)
        memory.fresh_until = monotonic() + _ANNOUNCEMENT_SECONDS

    def having_seen(old: EventTypeAnnouncement) -> EventTypeAnnouncement:
        old = replace(old, types=old.types.having_seen(types))
        new = [role for role in map(old.types.role, old.unread(types)) if role not in old.common]
        return replace(old, common=old.common.union(new[: COMMON_TYPES - len(old.common)]))

    if not plain and having_seen(memory.announcement) != memory.announcement:
        memory.announcement = await change_announcement(store, having_seen)
    return memory.announcement


async def _without_deleted(store: FeatureStore, sent: Sequence[events.ValidEvent]) -> Sequence[events.ValidEvent]:
    dated = {e.entry.user for e in sent if e.entry.user is not None and e.entry.timestamp is not None}
    if deleted := await store.deleted_users(list(dated)):
        return [e for e in sent if (at := deleted.get(e.entry.user)) is None or e.entry.time > at]
    return sent


async def _rules(
    store: FeatureStore, announcement: EventTypeAnnouncement, sent: Sequence[events.ValidEvent]
) -> events.EventRules:
    types, shared = announcement.types, _shared_roles(announcement)
    rare = {type for type in {event.entry.type for event in sent} if types.role(type) not in shared}
    wanted: dict[str, list[str]] = {}
    for entry in (event.entry for event in sent if event.entry.type in rare) if rare else ():
        if entry.user is not None:
            wanted.setdefault(entry.user, []).append(types.role(entry.type))
    own = {user: await _own_roles(store, user, roles, shared) for user, roles in wanted.items()}
    return events.EventRules(
        types, _memory_of(store).cap, lambda user, role: role in shared or role in own.get(user, ())
    )


def _shared_roles(announcement: EventTypeAnnouncement) -> set[str]:
    return {IMPRESSION, CLICK, IDENTIFY, *announcement.read, *announcement.common}


async def _own_roles(store: FeatureStore, user: str, wanted: list[str], shared: set[str]) -> set[str]:
    """The rare roles of which the user has a history, and as many of the wanted ones as there is room for."""
    own = {click.type for click in await store.backend.clicks(user)} - shared
    await give_way()  # SQLite reads on the event loop
    new = [role for role in dict.fromkeys(wanted) if role not in own and role not in shared]
    return own.union(new[: max(0, OWN_TYPES - len(own))])


async def _copy_history(store: FeatureStore, announcement: EventTypeAnnouncement, alias: str, user: str) -> None:
    clicks, kept = await store.backend.clicks(alias), _shared_roles(announcement)
    if rare := sorted({click.type for click in clicks} - kept):
        kept |= await _own_roles(store, user, rare, kept)
    await store.add_clicks([click._replace(user=user) for click in clicks if click.type in kept])


def _with_alias(user: str, alias: str, old: bytes | None) -> tuple[CompareAndSwap, int]:
    others = [key for key in msgspec.json.decode(old or b"[]") if key != alias]
    return CompareAndSwap(user, ITEMS, old, encode([*others, alias][-ALIASES:]), life=2 * HISTORY_LIFE), 1
