"""Counters, online. They follow the journal, and each batch of changes commits with its place in it."""

import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from functools import partial

import msgspec
import numpy as np

from rankd.features import counters
from rankd.features.counters import EMPTY, WIDTH, Ids, States
from rankd.features.parsing import parse
from rankd.features.schema import Field
from rankd.store.backend import Swap
from rankd.store.contract import Change, Store
from rankd.store.journal import ITEMS, USER_STREAMS, Cursor, Entry, decode_lines, encode_line, encode_lines
from rankd.store.records import encode

_KEY = "counting"
_STREAMS = (*USER_STREAMS, ITEMS)
_BYTES_A_STREAM = 8_000  # in one step, which holds up the worker's requests
_COUNTED = b'"event"', b'"counts"'  # most of what a load journals need not be decoded
_TURN = 0.5  # seconds for which other workers leave the counting to the last one that did it


class Counting(msgspec.Struct):
    cursor: Cursor | None = None
    fields: dict[str, int] = {}  # item fields that are counted too, each since when
    worker: str = ""
    at: float = 0


def counts_entry(id: int, state: States, at: int) -> Entry:
    """Adds a state to a counter."""
    return Entry("counts", at, request=str(id), data=encode(state.tolist()).decode())


def field_counters(name: str, keys: Iterable[str], records: Sequence[dict[str, object]]) -> Ids:
    if name.startswith(counters.LABEL):
        return counters.item_counters(keys, name)
    field = Field(name=name, side="item", type="category")
    return parse(field, [record.get(name) for record in records], strict=False)[:, 0]


def _decode(raw: bytes | None) -> Counting:
    return msgspec.json.decode(raw, type=Counting) if raw else Counting()


def _keys(ids: Ids) -> list[str]:
    return list(map(str, ids.tolist()))


class Counters:
    def __init__(self, store: Store) -> None:
        self._store, self._backend, self._name = store, store.backend, secrets.token_hex(4)

    async def read(self, ids: Ids, *, quick: bool = False) -> States:
        empty = EMPTY.tobytes()
        stored = await self._backend.read("count", _keys(ids), quick=quick)
        return np.frombuffer(b"".join([raw or empty for raw in stored])).reshape(-1, WIDTH)

    async def state(self) -> Counting:
        return _decode((await self._backend.read("state", [_KEY]))[0])

    async def count_by(self, fields: Collection[str]) -> dict[str, int]:
        """From now on, count for the values of these item fields too. Returns all such fields."""

        def step(old: bytes | None) -> tuple[Swap, int]:
            state = _decode(old)
            new = {name: self._store.clock() for name in fields if name not in state.fields}
            state.fields |= new
            return Swap(_KEY, ITEMS, old, encode(state)), len(new)

        await self._store.update("state", {_KEY: step})
        return (await self.state()).fields

    async def load(self, ids: Ids, states: States) -> int:
        """Set what the files add to each counter, in place of what an earlier load added, and count the changes."""

        def step(id: int, state: States, old: bytes | None) -> tuple[Swap, int]:
            added = counters.add(state[None], counters.negated(np.frombuffer(old)[None]))[0] if old else state
            line = encode_line(counts_entry(id, added, self._store.clock()))
            return Swap(str(id), ITEMS, old, new := state.tobytes(), line, counters.LIFE), new != old

        pairs = zip(ids.tolist(), states, strict=True)
        return await self._store.update("loaded", {str(id): partial(step, id, state) for id, state in pairs})

    async def catch_up(self, fields: Collection[str] = (), *, share: bool = False, step: int = _BYTES_A_STREAM) -> None:
        """Count what the journal holds now, by these fields too. With `share`, leave it to a worker that is at it."""
        goal: Cursor | None = None
        while True:
            (old,) = await self._backend.read("state", [_KEY])
            state = _decode(old)
            if any(name not in state.fields for name in fields):
                await self.count_by(fields)
                continue
            if share and state.worker != self._name and 0 <= time.time() - state.at < _TURN:
                return
            page = await self._store.read(_STREAMS, state.cursor, step)
            goal = goal if goal and goal.epoch == page.end.epoch else page.end
            if not page.lines and (not state.cursor or page.next == state.cursor):
                return
            entries = decode_lines(page.lines) if any(kind in page.lines for kind in _COUNTED) else []
            ids, added = await self._increments(entries, state.fields)
            states = counters.add(await self.read(ids), added).tobytes()
            new = encode(Counting(page.next, state.fields, self._name if share else "", time.time() * share))
            feed = encode_lines([Change(ids=ids.tobytes(), states=states)] if len(ids) else [])
            done = await self._backend.commit_counts(Swap(_KEY, ITEMS, old, new), _keys(ids), states, feed)
            if done and all(page.next.offsets[stream] >= goal.offsets[stream] for stream in _STREAMS):
                return

    async def contents(self) -> AsyncIterator[list[Entry]]:
        """Every counter, as the entries that would make it."""
        async for keys in self._backend.keys("count"):
            states = await self.read(np.array(list(map(int, keys)), np.uint64))
            yield [counts_entry(int(key), state, self._store.clock()) for key, state in zip(keys, states, strict=True)]

    async def _increments(self, entries: list[Entry], fields: dict[str, int]) -> tuple[Ids, States]:
        types = list(dict.fromkeys(["impression", *map(counters.counted_type, ["", *fields])]))
        events = [entry for entry in entries if entry.kind == "event" and entry.type in types]
        facts = [
            (e.at, e.at if e.timestamp is None else min(e.timestamp, e.at), types.index(e.type or "")) for e in events
        ]
        arrival, times, type = np.array(facts, np.int64).reshape(-1, 3).repeat([len(e.items) for e in events], 0).T
        numbers: dict[str, int] = {}
        item = np.array([numbers.setdefault(key, len(numbers)) for event in events for key in event.items], np.intp)
        records = await self._store.items(list(numbers)) if fields else []
        ids = []
        for name, since in {"": 0, **fields}.items():
            own = field_counters(name, numbers, records) if name else counters.item_counters(numbers)
            counted = (type == 0) | (type == types.index(counters.counted_type(name)))
            ids.append(own[item] * (counted & (arrival >= since)))
        loaded = [entry for entry in entries if entry.kind == "counts"]
        states = [counters.of_events(times, type > 0)] * len(ids)
        states.append(np.array([msgspec.json.decode(entry.data or "") for entry in loaded]).reshape(-1, WIDTH))
        ids.append(np.array([int(entry.request or 0) for entry in loaded], np.uint64))
        return counters.totals(np.concatenate(ids), np.concatenate(states))
