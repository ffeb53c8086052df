"""Telling the workers what the config's event types mean, and finding the types that nothing reads."""

from collections.abc import Collection

from msgspec.structs import replace

from rankd.clock import DAY
from rankd.features.counters import LABEL
from rankd.features.schema import CLICK
from rankd.store.corrections import held_events
from rankd.store.counting import OnlineCounters, noting_types
from rankd.store.event_types import (
    IMPRESSION,
    EventTypeAnnouncement,
    EventTypes,
    change_announcement,
    read_announcement,
)
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import USER_STREAMS, decode_lines

_BACKLOG_BYTES = 250_000  # of each stream


async def announce_types(store: FeatureStore, types: EventTypes, read: Collection[str]) -> None:
    """The names apply to every event that the store still holds. `read` are the further labels and histories."""
    counters, known = OnlineCounters(store), (await read_announcement(store)).types
    found: set[str] = set()
    lapsed: set[str] = set()
    if types.own - known.own:
        async for events in held_events(store):
            found |= types.own.intersection(entry.type for entry in events)
    if types.own & known.in_use:  # so that one stray event does not displace `impression` and `click` for ever
        await counters.catch_up()
        latest = {type: seen.latest for type, seen in (await counters.state()).seen.items()}
        usual = min(store.clock(), max(latest.get(IMPRESSION, 0), latest.get(CLICK, 0)))
        lapsed = {type for type in types.own if latest.get(type, usual) < usual - DAY}

    def change(old: EventTypeAnnouncement) -> EventTypeAnnouncement:
        return replace(old, types=types.having_seen((old.types.in_use - lapsed) | found), read=frozenset(read))

    if (await change_announcement(store, change)).types != (await counters.state()).types:
        await counters.catch_up()


async def unread_event_types(store: FeatureStore, also_read: Collection[str] = ()) -> dict[str, int]:
    """The types of the last day that no label or history reads, commonest first, with their numbers of events.

    It writes nothing. `also_read` is for the histories of served models, before any trainer has announced a config.
    """
    announcement, state = await read_announcement(store), await OnlineCounters(store).state()
    backlog = decode_lines((await store.read(USER_STREAMS, state.cursor, _BACKLOG_BYTES)).lines)
    seen = noting_types(state.seen, backlog, announcement.types, store.clock())
    labels = [name.removeprefix(LABEL) for name in state.fields if name.startswith(LABEL)]
    unread = announcement.unread(seen, [*also_read, *(() if announcement.read else labels)])
    counts = {type: seen[type].events for type in unread if seen[type].latest > store.clock() - DAY}
    return dict(sorted(counts.items(), key=lambda pair: -pair[1]))
