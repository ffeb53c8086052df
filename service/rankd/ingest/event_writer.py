"""Writing validated events to the feature store.

An event's role is what its type means under the config; see `rankd.store.event_types`. A user has one history for each
role. Senders choose types freely, so the number of histories that no label or model reads is limited. The first few
such roles are shared, which means that every user may have a history of them. Each user may have a few rare ones too.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from rankd.features.schema import CLICK, IMPRESSION
from rankd.ingest.deduplication import EventRules, write_new_events
from rankd.ingest.frequency_cap import FrequencyCap
from rankd.ingest.messages import ValidEvent
from rankd.slicing import yield_to_event_loop
from rankd.store.aliases import add_alias
from rankd.store.event_types import IDENTIFY, EventTypeAnnouncement, EventTypes, change_announcement, read_announcement
from rankd.store.feature_store import FeatureStore

_MAX_SHARED_UNREAD_ROLES = 16
_MAX_RARE_ROLES_PER_USER = 16
_EVENTS_PER_SLICE = 500
_ITEMS_PER_SLICE = 5000  # an event with more items has a slice to itself
_ANNOUNCEMENT_TTL_SECONDS = 1


class StoredEvents(NamedTuple):
    """How many events of a batch had each outcome."""

    stored: int
    duplicates: int
    deleted: int  # ignored, because they are dated before their user was deleted


@dataclass
class _WriterState:
    """What a process remembers between the batches that it writes to one store."""

    frequency_cap: FrequencyCap = field(default_factory=FrequencyCap)
    announcement: EventTypeAnnouncement = field(default_factory=EventTypeAnnouncement)
    announcement_expires: float = 0


_states: WeakKeyDictionary[FeatureStore, _WriterState] = WeakKeyDictionary()


async def write_events(store: FeatureStore, events: Sequence[ValidEvent]) -> StoredEvents:
    """Journal the events that are new, add them to histories, and link the anonymous ids of `identify` events.

    A large batch is stored in slices, and the worker serves other requests between them. If it fails halfway, sending
    the same batch again completes it.
    """
    await store.coverage.add_live([event.entry for event in events])
    announcement = await _announcement_after(store, dict.fromkeys(event.entry.type or "" for event in events))
    stored = deleted = 0
    links: list[tuple[str | None, str | None]] = []
    for number, part in enumerate(_slices(events)):
        if number:
            await yield_to_event_loop()
        kept = await _drop_events_before_deletion(store, part)
        stored += await write_new_events(store, kept, await _rules_for(store, announcement, kept))
        deleted += len(part) - len(kept)
        links += [(event.entry.user, event.entry.data) for event in kept if event.entry.type == IDENTIFY]
    for user, alias in dict.fromkeys(links):  # duplicates are linked too, in case the first attempt failed here
        assert user is not None and alias is not None
        await add_alias(store, user, alias)
        await _copy_history(store, announcement, alias, user)
    return StoredEvents(stored, len(events) - deleted - stored, deleted)


def unread_types(store: FeatureStore, types: Collection[str], also_read: Collection[str]) -> list[str]:
    """Return those of the types, which `write_events` has just written, that no label or history reads."""
    return _state_of(store).announcement.unread(types, also_read)


def _state_of(store: FeatureStore) -> _WriterState:
    return _states.get(store) or _states.setdefault(store, _WriterState())


def _slices(events: Sequence[ValidEvent]) -> Iterator[Sequence[ValidEvent]]:
    """Cut a batch into slices that are small in both events and items."""
    start = items = 0
    for k, event in enumerate(events):
        items += len(event.entry.items)
        if k > start and (items > _ITEMS_PER_SLICE or k - start == _EVENTS_PER_SLICE):
            yield events[start:k]
            start = k
            items = len(event.entry.items)
    yield events[start:]


async def _announcement_after(store: FeatureStore, sent_types: Collection[str]) -> EventTypeAnnouncement:
    """Record in the store's announcement that these types are being sent, and return it.

    Plain impressions and clicks cannot change it, so they use a cached copy and seldom need a round trip.
    """
    state = _state_of(store)
    plain = state.announcement.types == EventTypes() and {IMPRESSION, CLICK, IDENTIFY}.issuperset(sent_types)
    if not plain or monotonic() > state.announcement_expires:
        state.announcement = await read_announcement(store)
        state.announcement_expires = monotonic() + _ANNOUNCEMENT_TTL_SECONDS
    if not plain and _with_sent_types(sent_types, state.announcement) != state.announcement:
        state.announcement = await change_announcement(store, partial(_with_sent_types, sent_types))
    return state.announcement


def _with_sent_types(sent_types: Collection[str], announcement: EventTypeAnnouncement) -> EventTypeAnnouncement:
    """Mark the config's types among these as in use, and make unread ones shared while there is room."""
    announcement = replace(announcement, types=announcement.types.with_types_in_use(sent_types))
    unread_roles = map(announcement.types.role, announcement.unread(sent_types))
    new = [role for role in unread_roles if role not in announcement.common]
    room = _MAX_SHARED_UNREAD_ROLES - len(announcement.common)
    return replace(announcement, common=announcement.common.union(new[:room]))


async def _drop_events_before_deletion(store: FeatureStore, events: Sequence[ValidEvent]) -> Sequence[ValidEvent]:
    """Drop the events that are dated before their user was deleted, so that a replay brings no user back."""
    dated_users = {e.entry.user for e in events if e.entry.user is not None and e.entry.timestamp is not None}
    if deleted := await store.deleted_users(list(dated_users)):
        return [e for e in events if (at := deleted.get(e.entry.user)) is None or e.entry.time > at]
    return events


async def _rules_for(
    store: FeatureStore, announcement: EventTypeAnnouncement, events: Sequence[ValidEvent]
) -> EventRules:
    """Work out which of the events may join a history. Only events of rare roles need a look at the store."""
    types = announcement.types
    shared = _shared_roles(announcement)
    wanted: dict[str, list[str]] = {}
    if rare_types := {type for type in {event.entry.type for event in events} if types.role(type) not in shared}:
        for event in events:
            if event.entry.type in rare_types and event.entry.user is not None:
                wanted.setdefault(event.entry.user, []).append(types.role(event.entry.type))
    rare = {user: await _allowed_rare_roles(store, user, roles, shared) for user, roles in wanted.items()}

    def has_history(user: str, role: str) -> bool:
        if role == IMPRESSION:
            return announcement.impression_histories
        return role in shared or role in rare.get(user, ())

    return EventRules(types, _state_of(store).frequency_cap, has_history)


def _shared_roles(announcement: EventTypeAnnouncement) -> set[str]:
    """Return the roles that do not count against a user's limit of rare ones."""
    return {IMPRESSION, CLICK, IDENTIFY, *announcement.read, *announcement.common}


async def _allowed_rare_roles(store: FeatureStore, user: str, wanted: list[str], shared: set[str]) -> set[str]:
    """Return the rare roles of which the user has a history, and as many of the wanted ones as there is room for."""
    existing = {entry.type for entry in await store.backend.read_history(user)} - shared
    await yield_to_event_loop()  # SQLite reads on the event loop, so the read above let no other request run
    new = [role for role in dict.fromkeys(wanted) if role not in existing and role not in shared]
    return existing.union(new[: max(0, _MAX_RARE_ROLES_PER_USER - len(existing))])


async def _copy_history(store: FeatureStore, announcement: EventTypeAnnouncement, alias: str, user: str) -> None:
    """Give a user the histories of the anonymous id that they had before they signed in."""
    entries = await store.backend.read_history(alias)
    allowed = _shared_roles(announcement)
    if rare := sorted({entry.type for entry in entries} - allowed):
        allowed |= await _allowed_rare_roles(store, user, rare, allowed)
    await store.add_history_entries([entry._replace(user=user) for entry in entries if entry.type in allowed])
