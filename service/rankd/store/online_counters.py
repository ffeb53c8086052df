"""The online driver of the counters in `rankd.features.counters`.

It consumes the store's journal. Each batch of increments commits atomically with the new cursor, so every event is
counted exactly once, whichever worker counts it.
"""

import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from rankd.clock import DAY
from rankd.features import counters
from rankd.features.counters import EMPTY, WIDTH, Ids, States
from rankd.features.parsing import parse
from rankd.features.schema import CLICK, IMPRESSION, Field
from rankd.store.backend import CompareAndSwap
from rankd.store.backlog import backlog_events
from rankd.store.event_types import ANNOUNCEMENT_KEY, EventTypes, decode_announcement
from rankd.store.feature_store import FeatureStore, FeedChange
from rankd.store.history_repair import move_histories, redate_histories
from rankd.store.journal import CLOCK_TOLERANCE, ITEMS, USER_STREAMS, Cursor, JournalEntry, decode_lines, encode_lines
from rankd.store.records import encode

_STATE_KEY = "counting"
_STREAMS = (*USER_STREAMS, ITEMS)
_STEP_BYTES = 8_000  # of each stream; a step is small because it holds up the worker's requests
_COUNTED_KINDS = b'"event"', b'"counts"'  # a page without these is not decoded, which spares most of a load's entries
_TURN_SECONDS = 0.5  # for so long, other workers leave the counting to the last one that did it
_MAX_TRACKED_TYPES = 32
_MAX_UNSUMMED_PARTS = 16

type _Increments = tuple[Ids, States]  # counters' ids, and the state to add to each


class EventTypeActivity(NamedTuple):
    """How many events of one type have come since the type last paused for a day, and when the latest arrived."""

    events: int
    latest: int


class CountingState(msgspec.Struct):
    """How far the journal has been counted, and how. All workers share it through the store."""

    cursor: Cursor | None = None
    fields: dict[str, int] = {}  # the item fields and labels that have counters too, and since when
    worker: str = ""  # the worker whose turn it is to count
    at: float = 0  # when that worker last counted, in seconds of the system's clock
    types: EventTypes = EventTypes()  # the roles with which the backlog was counted
    seen: dict[str, EventTypeActivity] = {}  # by the type as it was sent, not by role
    latest: int = 0  # the latest time of arrival that was counted
    healed: Cursor | None = None  # no event before this cursor is still dated in the future
    steady_from: int = 0  # the first arrival after the last long pause, or after the last jump of a clock

    def track_arrivals(self, entries: list[JournalEntry]) -> None:
        """Advance `latest` and `steady_from` by the events among these entries."""
        for at in sorted({entry.at for entry in entries if entry.kind == "event"}):
            if at > self.latest + CLOCK_TOLERANCE:
                self.steady_from = at
            self.latest = max(self.latest, at)

    def jumped_ahead(self, now: int) -> bool:
        """Say whether arrivals jumped into the future. If they got there steadily, the local clock is behind."""
        return self.steady_from > now + CLOCK_TOLERANCE

    def watermark(self, now: int) -> int:
        """Return the best estimate of the present, from the local clock and the latest arrival."""
        return now if self.jumped_ahead(now) else max(now, self.latest)


def updated_activity(
    activity: dict[str, EventTypeActivity], entries: list[JournalEntry], types: EventTypes, now: int
) -> dict[str, EventTypeActivity]:
    """Return `activity` with these entries' events added. Among too many types, idle and rare ones are dropped."""
    events = [entry for entry in entries if entry.kind == "event"]
    latest = {event.type or "": min(event.at, now) for event in events}
    activity = dict(activity)
    for type, count in Counter(event.type or "" for event in events).items():
        before = activity.get(type, EventTypeActivity(0, 0))
        earlier_events = before.events if before.latest > latest[type] - DAY else 0
        activity[type] = EventTypeActivity(count + earlier_events, max(latest[type], min(before.latest, now)))
    if len(activity) <= _MAX_TRACKED_TYPES:
        return activity
    main = {IMPRESSION, CLICK, *types.own}
    by_priority = sorted(activity, key=lambda type: (type in main, activity[type].latest > now - DAY, activity[type]))
    return {type: activity[type] for type in by_priority[-_MAX_TRACKED_TYPES:]}


def counts_entry(id: int, state: States, at: int) -> JournalEntry:
    """Return the journal entry that adds a state to a counter."""
    return JournalEntry("counts", at, request=str(id), data=encode(state.tolist()).decode())


def field_counters(name: str, keys: Iterable[str], records: Sequence[dict[str, object]]) -> Ids:
    """Return each item's counter id for one counted field or label. `records` are the items' raw features."""
    if name.startswith(counters.LABEL_PREFIX):
        return counters.item_counters(keys, name)
    field = Field(name=name, side="item", type="category")
    return parse(field, [record.get(name) for record in records], strict=False)[:, 0]


class OnlineCounters:
    """Reads the store's counters, and keeps them up to date with its journal."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._backend = store.backend
        self._worker = secrets.token_hex(4)

    async def read(self, ids: Ids, *, quick: bool = False) -> States:
        """Return each counter's state. A counter that is not stored has the empty state."""
        empty = EMPTY.tobytes()
        stored = await self._backend.read("count", _store_keys(ids), quick=quick)
        return np.frombuffer(b"".join([raw or empty for raw in stored])).reshape(-1, WIDTH)

    async def state(self) -> CountingState:
        """Read the shared counting state from the store."""
        return _decode_state((await self._backend.read("state", [_STATE_KEY]))[0])

    async def add_counted_fields(self, fields: Collection[str]) -> dict[str, int]:
        """Start counting for the values of these item fields too. Return every counted field with its start time."""

        def step(old: bytes | None) -> tuple[CompareAndSwap, int]:
            state = _decode_state(old)
            new = {name: self._store.clock() for name in fields if name not in state.fields}
            state.fields |= new
            return CompareAndSwap(_STATE_KEY, ITEMS, old, encode(state)), len(new)

        await self._store.update("state", {_STATE_KEY: step})
        return (await self.state()).fields

    async def catch_up(self, fields: Collection[str] = (), *, share: bool = False, step: int = _STEP_BYTES) -> None:
        """Count everything that the journal holds now, in steps of about `step` bytes of each stream.

        `fields` are added to the counted fields first. With `share`, it returns at once if another worker is counting.
        """
        goal: Cursor | None = None
        while True:
            old, announcement = await self._backend.read("state", [_STATE_KEY, ANNOUNCEMENT_KEY])
            state = _decode_state(old)
            types = decode_announcement(announcement).types
            if any(name not in state.fields for name in fields):
                await self.add_counted_fields(fields)
                continue
            if share and state.worker != self._worker and 0 <= time.time() - state.at < _TURN_SECONDS:
                return
            if state.types != types:
                await self._recount_backlog(old, state, types)
                continue
            if state.jumped_ahead(self._store.clock()):
                await self._repair_future_dates(old, state)
                continue

            page = await self._store.read(_STREAMS, state.cursor, step)
            if goal is None or goal.epoch != page.end.epoch:
                goal = page.end
            if not page.lines and (not state.cursor or page.next == state.cursor):
                return
            entries = decode_lines(page.lines) if any(kind in page.lines for kind in _COUNTED_KINDS) else []
            state.track_arrivals(entries)
            now = state.watermark(self._store.clock())
            state.cursor = page.next
            state.worker, state.at = (self._worker, time.time()) if share else ("", 0.0)
            state.seen = updated_activity(state.seen, entries, types, now)
            committed = await self._commit(old, state, *await self._increments(entries, state, types))
            caught_up = all(page.next.offsets[stream] >= goal.offsets[stream] for stream in _STREAMS)
            if committed and caught_up and not state.jumped_ahead(now):
                return

    async def contents(self) -> AsyncIterator[list[JournalEntry]]:
        """Yield a snapshot of every counter, as the journal entries that would rebuild it."""
        async for keys in self._backend.keys("count"):
            states = await self.read(np.array(list(map(int, keys)), np.uint64))
            yield [counts_entry(int(key), state, self._store.clock()) for key, state in zip(keys, states, strict=True)]

    async def _commit(self, old: bytes | None, state: CountingState, ids: Ids, added: States) -> bool:
        """Add to the counters and store the new state, unless another worker has replaced `old` meanwhile."""
        stored = await self.read(ids)
        now = state.watermark(self._store.clock())
        limit = now + CLOCK_TOLERANCE
        states = counters.add(
            counters.clamp_future_times(stored, limit, now), counters.clamp_future_times(added, limit, now)
        ).tobytes()
        feed = encode_lines([FeedChange(ids=ids.tobytes(), states=states)] if len(ids) else [])
        swap = CompareAndSwap(_STATE_KEY, ITEMS, old, encode(state))
        return await self._backend.commit_counts(swap, _store_keys(ids), states, feed)

    async def _recount_backlog(self, old: bytes | None, state: CountingState, types: EventTypes) -> None:
        """Give the backlog's events their new roles. The counters commit with the state, so they change only once."""
        before = state.types
        state.types = types
        await move_histories(self._store, before, types)
        parts = [await self._increments([], state, types)]
        async for events in backlog_events(self._store, end=state.cursor or Cursor("", {})):
            changed = [e for e in events if before.role(e.type, e.value) != types.role(e.type, e.value)]
            ids, counted_before = await self._increments(changed, state, before)
            parts.append((ids, counters.negated(counted_before)))
            parts.append(await self._increments(changed, state, types))
            if len(parts) > _MAX_UNSUMMED_PARTS:
                parts = [_sum(parts)]
        await self._commit(old, state, *_sum(parts))

    async def _repair_future_dates(self, old: bytes | None, state: CountingState) -> None:
        """Bring the counters and history entries of events that a fast clock stamped back to the present."""
        now = self._store.clock()
        items = list(await redate_histories(self._store, state.healed, now))
        ids = np.unique(np.concatenate(list((await self._counter_ids(items, state.fields)).values())))
        latest_event = (await self.read(ids))[:, 0]
        ids = ids[latest_event > now + CLOCK_TOLERANCE]
        state.latest = state.steady_from = now
        state.healed = state.cursor
        await self._commit(old, state, ids, np.tile(EMPTY, (len(ids), 1)))  # a commit redates what it adds to

    async def _counter_ids(self, items: list[str], fields: Collection[str]) -> dict[str, Ids]:
        """Return the ids of the items' counters for each field. The items' own counters are under the name ""."""
        records = await self._store.items(items) if fields else []
        return {"": counters.item_counters(items)} | {name: field_counters(name, items, records) for name in fields}

    async def _increments(self, entries: list[JournalEntry], state: CountingState, types: EventTypes) -> _Increments:
        """Return what these entries add to each counter."""
        now = state.watermark(self._store.clock())
        roles = list(dict.fromkeys([IMPRESSION, *map(counters.counted_type, ["", *state.fields])]))
        event_rows: list[tuple[int, int, int]] = []
        event_items: list[Collection[str]] = []
        for entry in entries:
            if entry.kind == "event" and (role := types.role(entry.type, entry.value)) in roles:
                at = now if entry.at > now + CLOCK_TOLERANCE else entry.at
                event_rows.append((at, min(entry.time, at), roles.index(role)))
                event_items.append(set(entry.items).difference(entry.uncounted) if entry.uncounted else entry.items)

        # These arrays have one row for each item of each event.
        sizes = list(map(len, event_items))
        arrivals, times, role_indices = np.array(event_rows, np.int64).reshape(-1, 3).repeat(sizes, 0).T
        distinct: dict[str, int] = {}
        item_indices = np.array(
            [distinct.setdefault(key, len(distinct)) for items in event_items for key in items], np.intp
        )
        is_impression = role_indices == 0
        states = counters.event_states(times, ~is_impression)

        parts: list[_Increments] = []
        for name, ids in (await self._counter_ids(list(distinct), state.fields)).items():
            counted = is_impression | (role_indices == roles.index(counters.counted_type(name)))
            counted &= arrivals >= state.fields.get(name, 0)
            parts.append((ids[item_indices] * counted, states))  # the other rows get id 0, which the sum drops
        return _sum([*parts, _backfilled_increments(entries)])


def _backfilled_increments(entries: list[JournalEntry]) -> _Increments:
    """Decode the `counts` entries, which loads and restores write."""
    backfilled = [entry for entry in entries if entry.kind == "counts"]
    ids = np.array([int(entry.request or 0) for entry in backfilled], np.uint64)
    return ids, np.array([msgspec.json.decode(entry.data or "") for entry in backfilled]).reshape(-1, WIDTH)


def _sum(parts: Sequence[_Increments]) -> _Increments:
    return counters.sum_by_id(
        np.concatenate([ids for ids, _ in parts]), np.concatenate([states for _, states in parts])
    )


def _decode_state(raw: bytes | None) -> CountingState:
    return msgspec.json.decode(raw, type=CountingState) if raw else CountingState()


def _store_keys(ids: Ids) -> list[str]:
    return list(map(str, ids.tolist()))
