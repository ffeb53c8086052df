"""Counters, online. They follow the journal, and each batch of changes commits with its place in it."""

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
from rankd.features.schema import CLICK, Field
from rankd.store import event_types
from rankd.store.backend import CompareAndSwap
from rankd.store.corrections import CLOCK_TOLERANCE, held_events, move_histories, redate_histories
from rankd.store.event_types import IMPRESSION, EventTypes
from rankd.store.feature_store import FeatureStore, FeedChange
from rankd.store.journal import ITEMS, USER_STREAMS, Cursor, JournalEntry, decode_lines, encode_lines
from rankd.store.records import encode

_KEY = "counting"
_STREAMS = (*USER_STREAMS, ITEMS)
_BYTES_A_STREAM = 8_000  # in one step, which holds up the worker's requests
_COUNTED = b'"event"', b'"counts"'  # most of what a load journals need not be decoded
_TURN = 0.5  # seconds for which other workers leave the counting to the last one that did it
_MOST_TYPES, _PARTS_TO_SUM = 32, 16


class EventTypeActivity(NamedTuple):
    """The events of one type since it last paused for a day."""

    events: int
    latest: int


class CountingState(msgspec.Struct):
    cursor: Cursor | None = None
    fields: dict[str, int] = {}  # item fields that are counted too, each since when
    worker: str = ""
    at: float = 0
    types: EventTypes = EventTypes()  # the meaning that the held events were counted with
    seen: dict[str, EventTypeActivity] = {}  # by the type that was sent
    latest: int = 0  # the latest arrival that was counted
    healed: Cursor | None = None  # no event before this place is still dated in the future
    steady_from: int = 0  # the first arrival after the last long pause, or jump of a clock

    def note_arrivals(self, entries: list[JournalEntry]) -> None:
        for at in sorted({entry.at for entry in entries if entry.kind == "event"}):
            if at > self.latest + CLOCK_TOLERANCE:
                self.steady_from = at
            self.latest = max(self.latest, at)

    def is_ahead(self, now: int) -> bool:
        """Whether arrivals jumped into the future. If they led there steadily, it is this clock that is behind."""
        return self.steady_from > now + CLOCK_TOLERANCE

    def present(self, now: int) -> int:
        return now if self.is_ahead(now) else max(now, self.latest)


def noting_types(
    seen: dict[str, EventTypeActivity], entries: list[JournalEntry], types: EventTypes, now: int
) -> dict[str, EventTypeActivity]:
    """`seen` with these entries. When there are too many types, the idle and the rare ones go."""
    events, seen = [entry for entry in entries if entry.kind == "event"], dict(seen)
    latest = {entry.type or "": min(entry.at, now) for entry in events}
    for type, count in Counter(entry.type or "" for entry in events).items():
        before, at = seen.get(type, EventTypeActivity(0, 0)), latest[type]
        seen[type] = EventTypeActivity(
            count + before.events * (before.latest > at - DAY), max(at, min(before.latest, now))
        )
    if len(seen) <= _MOST_TYPES:
        return seen
    main = {IMPRESSION, CLICK, *types.own}
    order = sorted(seen, key=lambda type: (type in main, seen[type].latest > now - DAY, seen[type]))
    return {type: seen[type] for type in order[-_MOST_TYPES:]}


def counts_entry(id: int, state: States, at: int) -> JournalEntry:
    """Adds a state to a counter."""
    return JournalEntry("counts", at, request=str(id), data=encode(state.tolist()).decode())


def field_counters(name: str, keys: Iterable[str], records: Sequence[dict[str, object]]) -> Ids:
    if name.startswith(counters.LABEL):
        return counters.item_counters(keys, name)
    field = Field(name=name, side="item", type="category")
    return parse(field, [record.get(name) for record in records], strict=False)[:, 0]


def _decode(raw: bytes | None) -> CountingState:
    return msgspec.json.decode(raw, type=CountingState) if raw else CountingState()


def _keys(ids: Ids) -> list[str]:
    return list(map(str, ids.tolist()))


class OnlineCounters:
    def __init__(self, store: FeatureStore) -> None:
        self._store, self._backend, self._name = store, store.backend, secrets.token_hex(4)

    async def read(self, ids: Ids, *, quick: bool = False) -> States:
        empty = EMPTY.tobytes()
        stored = await self._backend.read("count", _keys(ids), quick=quick)
        return np.frombuffer(b"".join([raw or empty for raw in stored])).reshape(-1, WIDTH)

    async def state(self) -> CountingState:
        return _decode((await self._backend.read("state", [_KEY]))[0])

    async def count_by(self, fields: Collection[str]) -> dict[str, int]:
        """From now on, count for the values of these item fields too. Returns all such fields."""

        def step(old: bytes | None) -> tuple[CompareAndSwap, int]:
            state = _decode(old)
            new = {name: self._store.clock() for name in fields if name not in state.fields}
            state.fields |= new
            return CompareAndSwap(_KEY, ITEMS, old, encode(state)), len(new)

        await self._store.update("state", {_KEY: step})
        return (await self.state()).fields

    async def catch_up(self, fields: Collection[str] = (), *, share: bool = False, step: int = _BYTES_A_STREAM) -> None:
        """Count what the journal holds now, by these fields too. With `share`, leave it to a worker that is at it."""
        goal: Cursor | None = None
        while True:
            old, announced = await self._backend.read("state", [_KEY, event_types.KEY])
            state, types = _decode(old), event_types.decode_announcement(announced).types
            if any(name not in state.fields for name in fields):
                await self.count_by(fields)
                continue
            if share and state.worker != self._name and 0 <= time.time() - state.at < _TURN:
                return
            if state.types != types:
                await self._recount(old, state, types)
                continue
            if state.is_ahead(self._store.clock()):
                await self._heal(old, state)
                continue
            page = await self._store.read(_STREAMS, state.cursor, step)
            goal = goal if goal and goal.epoch == page.end.epoch else page.end
            if not page.lines and (not state.cursor or page.next == state.cursor):
                return
            entries = decode_lines(page.lines) if any(kind in page.lines for kind in _COUNTED) else []
            state.note_arrivals(entries)
            now = state.present(self._store.clock())
            state.cursor, state.worker, state.at = page.next, self._name if share else "", time.time() * share
            state.seen = noting_types(state.seen, entries, types, now)
            done = await self._commit(old, state, *await self._increments(entries, state, types))
            caught_up = all(page.next.offsets[stream] >= goal.offsets[stream] for stream in _STREAMS)
            if done and caught_up and not state.is_ahead(now):
                return

    async def contents(self) -> AsyncIterator[list[JournalEntry]]:
        """Every counter, as the entries that would make it."""
        async for keys in self._backend.keys("count"):
            states = await self.read(np.array(list(map(int, keys)), np.uint64))
            yield [counts_entry(int(key), state, self._store.clock()) for key, state in zip(keys, states, strict=True)]

    async def _commit(self, old: bytes | None, state: CountingState, ids: Ids, added: States) -> bool:
        """Add to the counters and replace the state, unless another worker has changed the state meanwhile."""
        stored, now = await self.read(ids), state.present(self._store.clock())
        states = counters.add(*(counters.redated(s, now + CLOCK_TOLERANCE, now) for s in (stored, added))).tobytes()
        feed = encode_lines([FeedChange(ids=ids.tobytes(), states=states)] if len(ids) else [])
        return await self._backend.commit_counts(
            CompareAndSwap(_KEY, ITEMS, old, encode(state)), _keys(ids), states, feed
        )

    async def _recount(self, old: bytes | None, state: CountingState, types: EventTypes) -> None:
        """Give the held events their new roles. The counters change in the same step as the state, and so only once."""
        before, state.types = state.types, types
        await move_histories(self._store, before, types)
        parts = [await self._increments([], state, types)]
        async for events in held_events(self._store, end=state.cursor or Cursor("", {})):
            changed = [e for e in events if before.role(e.type, e.value) != types.role(e.type, e.value)]
            ids, counted = await self._increments(changed, state, before)
            parts += (ids, counters.negated(counted)), await self._increments(changed, state, types)
            if len(parts) > _PARTS_TO_SUM:
                parts = [_sum(parts)]
        await self._commit(old, state, *_sum(parts))

    async def _heal(self, old: bytes | None, state: CountingState) -> None:
        """Events were stamped by a clock that was ahead. Bring their counters and history entries back to now."""
        now = self._store.clock()
        items = list(await redate_histories(self._store, state.healed, now))
        ids = np.unique(np.concatenate(list((await self._counters_of(items, state.fields)).values())))
        ids = ids[(await self.read(ids))[:, 0] > now + CLOCK_TOLERANCE]
        state.latest, state.steady_from, state.healed = now, now, state.cursor
        await self._commit(old, state, ids, np.tile(EMPTY, (len(ids), 1)))

    async def _counters_of(self, items: list[str], fields: Collection[str]) -> dict[str, Ids]:
        """Each item's own counter, under "", and its counter for each of the fields."""
        records = await self._store.items(items) if fields else []
        return {"": counters.item_counters(items)} | {name: field_counters(name, items, records) for name in fields}

    async def _increments(
        self, entries: list[JournalEntry], state: CountingState, types: EventTypes
    ) -> tuple[Ids, States]:
        fields, now = state.fields, state.present(self._store.clock())
        roles = list(dict.fromkeys([IMPRESSION, *map(counters.counted_type, ["", *fields])]))
        facts, counted = [], []
        for entry in entries:
            if entry.kind == "event" and (role := types.role(entry.type, entry.value)) in roles:
                at = now if entry.at > now + CLOCK_TOLERANCE else entry.at
                facts.append((at, min(entry.time, at), roles.index(role)))
                counted.append(set(entry.items).difference(entry.uncounted) if entry.uncounted else entry.items)
        arrival, times, type = np.array(facts, np.int64).reshape(-1, 3).repeat(list(map(len, counted)), 0).T
        numbers: dict[str, int] = {}
        item = np.array([numbers.setdefault(key, len(numbers)) for items in counted for key in items], np.intp)
        parts, states = [], counters.of_events(times, type > 0)
        for name, own in (await self._counters_of(list(numbers), fields)).items():
            wanted = (type == 0) | (type == roles.index(counters.counted_type(name)))
            parts.append((own[item] * (wanted & (arrival >= fields.get(name, 0))), states))
        loaded = [entry for entry in entries if entry.kind == "counts"]
        states = np.array([msgspec.json.decode(entry.data or "") for entry in loaded]).reshape(-1, WIDTH)
        return _sum([*parts, (np.array([int(entry.request or 0) for entry in loaded], np.uint64), states)])


def _sum(parts: Sequence[tuple[Ids, States]]) -> tuple[Ids, States]:
    return counters.totals(np.concatenate([ids for ids, _ in parts]), np.concatenate([states for _, states in parts]))
