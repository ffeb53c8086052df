"""Announcing the config's event types to the workers, and reporting the types that the config does not read."""

from collections.abc import Collection

from msgspec.structs import replace

from rankd.clock import DAY
from rankd.features.counters import LABEL_PREFIX
from rankd.features.schema import CLICK, IMPRESSION
from rankd.store.backlog import backlog_events
from rankd.store.event_types import EventTypeAnnouncement, EventTypes, change_announcement, read_announcement
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import USER_STREAMS, decode_lines
from rankd.store.online_counters import OnlineCounters, updated_activity

_UNCOUNTED_BYTES = 250_000  # how much of each stream is read beyond what the counters have seen


async def announce_types(
    store: FeatureStore, types: EventTypes, read: Collection[str], *, impression_histories: bool = True
) -> None:
    """Store the config's event types. They apply to later events, and to every event that is still in the backlog.

    `read` names the config's auxiliary labels and the event types of its histories.
    """
    counters = OnlineCounters(store)
    announced = (await read_announcement(store)).types
    in_backlog: set[str] = set()
    if types.own - announced.own:
        async for events in backlog_events(store):
            in_backlog |= types.own.intersection(event.type for event in events)
    lapsed = await _lapsed_types(store, types) if types.own & announced.in_use else set()

    def change(old: EventTypeAnnouncement) -> EventTypeAnnouncement:
        in_use = (old.types.in_use - lapsed) | in_backlog
        return replace(
            old, types=types.with_types_in_use(in_use), read=frozenset(read), impression_histories=impression_histories
        )

    announcement = await change_announcement(store, change)
    if announcement.types != (await counters.state()).types:
        await counters.catch_up()  # this recounts the backlog with the new roles


async def _lapsed_types(store: FeatureStore, types: EventTypes) -> set[str]:
    """Return the config's own types that have been absent for a day in which `impression` or `click` came.

    They stop being in use, so that one stray event does not displace `impression` and `click` for ever.
    """
    counters = OnlineCounters(store)
    await counters.catch_up()
    latest = {type: activity.latest for type, activity in (await counters.state()).seen.items()}
    latest_default = min(store.clock(), max(latest.get(IMPRESSION, 0), latest.get(CLICK, 0)))
    return {type for type in types.own if latest.get(type, latest_default) < latest_default - DAY}


async def unread_event_types(store: FeatureStore, also_read: Collection[str] = ()) -> dict[str, int]:
    """Return the last day's event types that no label or history reads, with their counts, commonest first.

    It writes nothing. `also_read` names the histories of served models, in case no trainer has announced a config yet.
    """
    announcement = await read_announcement(store)
    state = await OnlineCounters(store).state()
    uncounted = decode_lines((await store.read(USER_STREAMS, state.cursor, _UNCOUNTED_BYTES)).lines)
    activity = updated_activity(state.seen, uncounted, announcement.types, store.clock())
    read = list(also_read)
    if not announcement.read:  # the labels that are being counted stand in for the announcement
        read += [name.removeprefix(LABEL_PREFIX) for name in state.fields if name.startswith(LABEL_PREFIX)]
    unread = announcement.unread(activity, read)
    counts = {type: activity[type].events for type in unread if activity[type].latest > store.clock() - DAY}
    return dict(sorted(counts.items(), key=lambda pair: -pair[1]))
