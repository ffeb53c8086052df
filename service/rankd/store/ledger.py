"""Adding the files' events and restored counts to counters, each once.

Every counter that either has touched has a note of what was added. The note changes in the same step that journals the
addition, so work that is killed halfway can be repeated.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rankd.features import counters
from rankd.features.counters import EMPTY, SHOWN, WIDTH, Ids, States
from rankd.store.backend import CompareAndSwap
from rankd.store.counting import OnlineCounters, counts_entry
from rankd.store.coverage import CoveredSpans, Spans
from rankd.store.feature_store import BATCH, FeatureStore
from rankd.store.journal import ITEMS, encode_line
from rankd.store.records import encode

COUNTING_STEP = 500_000  # bytes of each stream; unlike a worker, a command holds up no request

Mask = NDArray[np.bool_]
Span = tuple[int, int]
_NO_SPAN = 0, -1
_EMPTY = EMPTY.tobytes()


class LedgerEntry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """It is stored after the state that loads have added. An earlier release stored that state alone."""

    span: Span | None = None  # of the files that were last loaded
    partial: bool = False  # the counter may hold more of the files' events than that state does
    restored: int = 0  # the moment of the lost contents that were added
    owed: Span | None = None  # a restore took back a load that had events outside this span, which it did not bring


class CounterLedger(NamedTuple):
    """Some counters, in the order of their ids, and what was added to them."""

    ids: Ids
    stored: list[bytes | None]
    notes: list[LedgerEntry | None]
    loaded: States
    counts: States


_decode_note = msgspec.json.Decoder(LedgerEntry).decode


def restored_type(moment: int) -> str:
    """The `type` of the journal's entries that a restore adds."""
    return f"restored {moment}"


def overlap(a: States, b: States) -> Mask:
    """Whether the times from the first to the latest event of two states meet."""
    return np.asarray((a[:, 1] <= b[:, 0]) & (b[:, 1] <= a[:, 0]))


def exceeded(ids: Ids, states: States, loaded: States) -> dict[int, Span]:
    """The span of each counter whose load has events from before or after it."""
    beyond = (loaded[:, 1] < states[:, 1]) | (loaded[:, 0] > states[:, 0])
    spans = zip(ids[beyond].tolist(), states[beyond, :2].tolist(), strict=True)
    return {id: (int(first), int(last)) for id, (last, first) in spans}


def within(times: NDArray[np.float64], spans: Spans) -> Mask:
    edges = np.array([(first, last + 1) for first, last in spans], np.float64).ravel()
    return np.asarray(edges.searchsorted(times, "right") % 2 == 1)


async def read_ledger(store: FeatureStore, ids: Ids) -> CounterLedger:
    source, stored = OnlineCounters(store), list[bytes | None]()
    parts = [ids[start : start + 10 * BATCH] for start in range(0, len(ids), 10 * BATCH)]
    for part in parts:
        stored += await store.backend.read("loaded", list(map(str, part.tolist())))
    await source.catch_up(step=COUNTING_STEP)  # so that the counters hold all that these notes tell of
    counts = np.concatenate([np.zeros((0, WIDTH)), *[await source.read(part) for part in parts]])
    loaded = np.frombuffer(b"".join([(raw or _EMPTY)[: len(_EMPTY)] for raw in stored])).reshape(-1, WIDTH)
    notes = [_decode_note(raw[len(_EMPTY) :] or b"{}") if raw else None for raw in stored]
    return CounterLedger(ids, stored, notes, loaded, counts)


class CounterLoad:
    """One load of the events of a span of time.

    An event counts unless the counter already has events of its time, from the service or from an earlier load. Files
    that span all that earlier loads added to a counter take their place, so a corrected export corrects it.
    """

    def __init__(self, ledger: CounterLedger, covered: CoveredSpans, span: Span) -> None:
        self._ledger, self._covered, self._span = ledger, covered, span
        counts = ledger.counts
        expired = (counts[:, 1] > ledger.loaded[:, 1]) | (counts[:, 1] == EMPTY[1])
        self._notes = [None if gone else note for note, gone in zip(ledger.notes, expired.tolist(), strict=True)]
        self._loaded = loaded = np.where(expired[:, None], EMPTY, ledger.loaded)
        self._has_live = (counts - loaded)[:, [SHOWN.stop - 1, -1]].sum(axis=1) > 0.5  # the counts that never decay
        whole = np.array([note is not None and not note.partial for note in self._notes], bool)
        self._replaces = whole & (span[0] <= loaded[:, 1]) & (loaded[:, 0] <= span[1])
        self._last = self._spans(lambda note: note.span)
        self._owed = self._spans(lambda note: note.owed)

    @property
    def takes_all(self) -> bool:
        return bool((self._ledger.counts[:, 1] == EMPTY[1]).all())

    def takes(self, ids: Ids, times: NDArray[np.float64]) -> Mask:
        """Whether each event, of that counter and time, is to be counted."""
        k, covered = self._ledger.ids.searchsorted(ids), self._covered

        def between(first: NDArray[np.float64], last: NDArray[np.float64]) -> Mask:
            return (first[k] <= times) & (times <= last[k])

        counts, loaded, owed, last = self._ledger.counts, self._loaded, self._owed, self._last
        earlier = within(times, covered.loaded) | within(times, covered.unknown)
        earlier &= between(counts[:, 1] // 1000 * 1000, counts[:, 0])  # an export may round times to the second
        earlier = np.where((owed[:, 0] <= owed[:, 1])[k], between(owed[:, 0] // 1000 * 1000, owed[:, 1]), earlier)
        earlier |= between(last[:, 0], last[:, 1])
        earlier &= ~(self._replaces[k] & (between(loaded[:, 1], loaded[:, 0]) | between(last[:, 0], last[:, 1])))
        return ~earlier & ~(self._has_live[k] & within(times, covered.live))

    async def write(self, store: FeatureStore, ids: Ids, states: States, advance: Callable[[int], None]) -> None:
        """`states` are the sums of the events that it takes."""
        ledger, replaces, counts = self._ledger, self._replaces[:, None], self._ledger.counts
        taken = np.tile(EMPTY, (len(ledger.ids), 1))
        taken[ledger.ids.searchsorted(ids)] = states
        added = np.where(replaces, counters.add(taken, counters.negated(self._loaded)), taken)
        loaded = np.where(replaces, taken, counters.add(self._loaded, taken))
        added[(loaded == self._loaded).all(axis=1)] = EMPTY
        has_earlier = np.zeros(len(counts), bool)
        for first, last in (*self._covered.loaded, *self._covered.unknown):
            has_earlier |= (counts[:, 1] <= last) & (first <= counts[:, 0])
        notes = [
            LedgerEntry(
                self._span, (note.partial or (live and not note.span)) if note else earlier, old.restored if old else 0
            )
            for old, note, live, earlier in zip(
                ledger.notes, self._notes, self._has_live.tolist(), has_earlier.tolist(), strict=True
            )
        ]
        await _write(store, ledger, notes, loaded, added, None, advance)
        await store.coverage.add_loaded(*self._span)

    def _spans(self, of: Callable[[LedgerEntry], Span | None]) -> NDArray[np.float64]:
        return np.array([(note and of(note)) or _NO_SPAN for note in self._notes], np.float64).reshape(-1, 2)


async def restore_counters(
    store: FeatureStore, ids: Ids, states: States, moment: int, owed: Mapping[int, Span]
) -> tuple[int, bool]:
    """Add the counts that were lost at a moment, unless that was done, in place of loads of the same time.

    `owed` has the spans of those that lack a load already. Returns how many counters changed,
    and whether the files must be loaded again for events that only they hold.
    """
    ledger = await read_ledger(store, ids)
    back = overlap(ledger.loaded, states)
    owed = {**exceeded(ids[back], states[back], ledger.loaded[back]), **owed}
    added = np.where(back[:, None], counters.add(states, counters.negated(ledger.loaded)), states)
    loaded, notes = np.where(back[:, None], EMPTY, ledger.loaded), []
    for k, (id, note) in enumerate(zip(ids.tolist(), (note or LedgerEntry() for note in ledger.notes), strict=True)):
        if note.restored == moment:
            added[k], loaded[k] = EMPTY, ledger.loaded[k]
        elif back[k]:
            note = LedgerEntry(None, True, moment, owed.get(id))
        else:
            note = replace(note, partial=True, restored=moment, owed=owed.get(id))
        notes.append(note)
    changed = await _write(store, ledger, notes, loaded, added, restored_type(moment), lambda _: None)
    return changed, any(note.owed for note in notes)


async def _write(
    store: FeatureStore,
    ledger: CounterLedger,
    notes: list[LedgerEntry],
    loaded: States,
    added: States,
    type: str | None,
    advance: Callable[[int], None],
) -> int:
    """A note that has changed since it was read is left to the load that changed it."""
    changed, adds, source = 0, (added != EMPTY).any(axis=1).tolist(), OnlineCounters(store)
    for start in range(0, len(notes), BATCH):
        swaps, now = [], store.clock()
        for k, id in enumerate(part := ledger.ids[start : start + BATCH].tolist(), start):
            if (new := loaded[k].tobytes() + encode(notes[k])) != ledger.stored[k] or adds[k]:
                line = encode_line(replace(counts_entry(id, added[k], now), type=type)) if adds[k] else b""
                swaps.append(CompareAndSwap(str(id), ITEMS, ledger.stored[k], new, line, counters.LIFE))
        if swaps:
            changed += len(swaps) - len(await store.backend.swap("loaded", swaps))
            await source.catch_up(step=COUNTING_STEP)  # before later entries can push these out of the stream
        advance(len(part))
    return changed
