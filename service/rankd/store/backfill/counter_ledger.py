"""Adding the data files' events and restored counts to the counters, exactly once.

The ledger has an entry for every counter that a load or a restore has touched, which says what was added. The entry
changes in the same atomic write that journals the addition, so a backfill that is killed halfway can be repeated.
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
from rankd.store.backfill.coverage import CoveredSpans, Spans
from rankd.store.feature_store import BATCH, FeatureStore
from rankd.store.journal import ITEMS, encode_line
from rankd.store.online_counters import OnlineCounters, counts_entry
from rankd.store.records import encode

BULK_STEP_BYTES = 500_000  # of each stream; unlike a worker, a command holds up no request with large steps

Mask = NDArray[np.bool_]
Times = NDArray[np.float64]
Span = tuple[int, int]  # the first and the last millisecond

_NO_SPAN = 0, -1
_EMPTY_BYTES = EMPTY.tobytes()
_LATEST, _FIRST = 0, 1  # the columns of a state that hold the times of its latest and its first event
_UNDECAYED = [SHOWN.stop - 1, -1]  # the columns that hold the impressions and the clicks of all time


class LedgerEntry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What backfills have done to one counter.

    The stored value is the state that loads have added, followed by this entry as JSON. An earlier release stored the
    state alone.
    """

    span: Span | None = None  # the span of the files that were last loaded
    partial: bool = False  # whether the counter may hold more of the files' events than the loaded state does
    restored: int = 0  # the moment at which the store lost the counts that a restore has added
    # The span of the restored counts, if they replaced a load that had events outside it. A new load must add those.
    owed: Span | None = None


class CounterLedger(NamedTuple):
    """Some counters and their ledger entries, in the order of their ids."""

    ids: Ids
    stored: list[bytes | None]  # the ledger's values as they were read, for compare-and-swap
    entries: list[LedgerEntry | None]
    loaded: States  # what loads have added to each counter
    counts: States  # the counters themselves


_decode_entry = msgspec.json.Decoder(LedgerEntry).decode


def restore_entry_type(moment: int) -> str:
    """Return the `type` of the journal entries with which a restore adds the counts that were lost at a moment."""
    return f"restored {moment}"


def spans_overlap(a: States, b: States) -> Mask:
    """Say for each pair of states whether their spans, from the first to the latest event, overlap."""
    return np.asarray((a[:, _FIRST] <= b[:, _LATEST]) & (b[:, _FIRST] <= a[:, _LATEST]))


def owed_spans(ids: Ids, states: States, loaded: States) -> dict[int, Span]:
    """Return the span of each of `states` whose `loaded` state has events before or after that span, by counter id."""
    beyond = (loaded[:, _FIRST] < states[:, _FIRST]) | (loaded[:, _LATEST] > states[:, _LATEST])
    spans = zip(ids[beyond].tolist(), states[beyond, :2].tolist(), strict=True)
    return {id: (int(first), int(latest)) for id, (latest, first) in spans}


def in_spans(times: Times, spans: Spans) -> Mask:
    """Say for each time whether one of the spans contains it."""
    edges = np.array([(first, last + 1) for first, last in spans], np.float64).ravel()
    return np.asarray(edges.searchsorted(times, "right") % 2 == 1)


async def read_ledger(store: FeatureStore, ids: Ids) -> CounterLedger:
    """Read some counters and their ledger entries. The ids must be sorted."""
    online = OnlineCounters(store)
    parts = [ids[start : start + 10 * BATCH] for start in range(0, len(ids), 10 * BATCH)]
    stored: list[bytes | None] = []
    for part in parts:
        stored += await store.backend.read("loaded", list(map(str, part.tolist())))
    await online.catch_up(step=BULK_STEP_BYTES)  # so that the counters hold every addition that the ledger records
    counts = np.concatenate([np.zeros((0, WIDTH)), *[await online.read(part) for part in parts]])
    state_size = len(_EMPTY_BYTES)
    loaded = np.frombuffer(b"".join([(raw or _EMPTY_BYTES)[:state_size] for raw in stored])).reshape(-1, WIDTH)
    entries = [_decode_entry(raw[state_size:] or b"{}") if raw else None for raw in stored]
    return CounterLedger(ids, stored, entries, loaded, counts)


class CounterLoad:
    """One load of the data files' events, which cover `span`, into the counters.

    An event counts unless its counter already has events of that time, from the service or from an earlier load. Files
    that span all that earlier loads added to a counter replace those loads, so a corrected export corrects the counter.
    """

    def __init__(self, ledger: CounterLedger, covered: CoveredSpans, span: Span) -> None:
        self._ledger = ledger
        self._covered = covered
        self._span = span
        counts = ledger.counts
        # A counter that is empty, or starts later than what was loaded, has expired since. Its entry no longer holds.
        expired = (counts[:, _FIRST] > ledger.loaded[:, _FIRST]) | (counts[:, _FIRST] == EMPTY[_FIRST])
        self._entries = [None if gone else entry for entry, gone in zip(ledger.entries, expired.tolist(), strict=True)]
        self._loaded = np.where(expired[:, None], EMPTY, ledger.loaded)
        self._has_live = (counts - self._loaded)[:, _UNDECAYED].sum(axis=1) > 0.5
        complete = np.array([entry is not None and not entry.partial for entry in self._entries], bool)
        self._replaces = complete & (span[0] <= self._loaded[:, _FIRST]) & (self._loaded[:, _LATEST] <= span[1])
        self._last_load_spans = self._spans(lambda entry: entry.span)
        self._owed_spans = self._spans(lambda entry: entry.owed)

    @property
    def takes_all(self) -> bool:
        """Whether every counter is empty, so that all events count and `takes` need not be asked."""
        return bool((self._ledger.counts[:, _FIRST] == EMPTY[_FIRST]).all())

    def takes(self, ids: Ids, times: Times) -> Mask:
        """Say for each event, given by its counter's id and its time, whether this load counts it."""
        rows = self._ledger.ids.searchsorted(ids)
        counts, covered, owed = self._ledger.counts, self._covered, self._owed_spans

        def between(first: Times, last: Times) -> Mask:
            """Say for each event whether its time is between its own counter's two bounds."""
            return (first[rows] <= times) & (times <= last[rows])

        # An earlier backfill has the event if it covered that time, and the counter's own span includes it.
        backfilled = in_spans(times, covered.loaded) | in_spans(times, covered.unknown)
        backfilled &= between(_whole_seconds(counts[:, _FIRST]), counts[:, _LATEST])
        # Where a restore has replaced a load, the counter has only the restored span.
        is_owed = (owed[:, 0] <= owed[:, 1])[rows]
        backfilled = np.where(is_owed, between(_whole_seconds(owed[:, 0]), owed[:, 1]), backfilled)
        in_last_load = between(self._last_load_spans[:, 0], self._last_load_spans[:, 1])
        backfilled |= in_last_load
        # The events of the loads that this one replaces are subtracted, so they count anew.
        in_earlier_loads = in_last_load | between(self._loaded[:, _FIRST], self._loaded[:, _LATEST])
        backfilled &= ~(self._replaces[rows] & in_earlier_loads)
        received_live = self._has_live[rows] & in_spans(times, covered.live)
        return ~backfilled & ~received_live

    async def write(self, store: FeatureStore, ids: Ids, states: States, advance: Callable[[int], None]) -> None:
        """Add to the counters. `states` sum the events that `takes` chose, and `advance` is told the progress."""
        ledger = self._ledger
        taken = np.tile(EMPTY, (len(ledger.ids), 1))
        taken[ledger.ids.searchsorted(ids)] = states
        replaces = self._replaces[:, None]
        added = np.where(replaces, counters.add(taken, counters.negated(self._loaded)), taken)
        loaded = np.where(replaces, taken, counters.add(self._loaded, taken))
        added[(loaded == self._loaded).all(axis=1)] = EMPTY
        await _write_ledger(store, ledger, self._new_entries(), loaded, added, None, advance)
        await store.coverage.add_loaded(*self._span)

    def _new_entries(self) -> list[LedgerEntry]:
        """Return each counter's ledger entry as it is after this load."""
        counts = self._ledger.counts
        overlaps_backfill = np.zeros(len(counts), bool)
        for first, last in (*self._covered.loaded, *self._covered.unknown):
            overlaps_backfill |= (counts[:, _FIRST] <= last) & (first <= counts[:, _LATEST])
        entries = []
        for stored, valid, has_live, overlaps in zip(
            self._ledger.entries, self._entries, self._has_live.tolist(), overlaps_backfill.tolist(), strict=True
        ):
            partial = (valid.partial or (has_live and not valid.span)) if valid else overlaps
            entries.append(LedgerEntry(self._span, partial, stored.restored if stored else 0))
        return entries

    def _spans(self, span_of: Callable[[LedgerEntry], Span | None]) -> Times:
        """Return one span [first, last] for each counter. It is empty where the counter's entry has none."""
        return np.array([(entry and span_of(entry)) or _NO_SPAN for entry in self._entries], np.float64).reshape(-1, 2)


async def restore_counters(
    store: FeatureStore, ids: Ids, states: States, moment: int, owed: Mapping[int, Span]
) -> tuple[int, bool]:
    """Add the counts that the store lost at `moment`, unless that has been done. They replace loads of the same time.

    `owed` has the spans of the counters whose lost counts already lack a part of a load. Return how many counters
    changed, and whether the files must be loaded again for events that only they hold.
    """
    ledger = await read_ledger(store, ids)
    replaces_load = spans_overlap(ledger.loaded, states)
    owed = {**owed_spans(ids[replaces_load], states[replaces_load], ledger.loaded[replaces_load]), **owed}
    added = np.where(replaces_load[:, None], counters.add(states, counters.negated(ledger.loaded)), states)
    loaded = np.where(replaces_load[:, None], EMPTY, ledger.loaded)
    entries = []
    for k, id in enumerate(ids.tolist()):
        entry = ledger.entries[k] or LedgerEntry()
        if entry.restored == moment:  # an earlier attempt has restored this counter
            added[k] = EMPTY
            loaded[k] = ledger.loaded[k]
        else:
            span = None if replaces_load[k] else entry.span
            entry = LedgerEntry(span, partial=True, restored=moment, owed=owed.get(id))
        entries.append(entry)
    changed = await _write_ledger(store, ledger, entries, loaded, added, restore_entry_type(moment), lambda _: None)
    return changed, any(entry.owed for entry in entries)


async def _write_ledger(
    store: FeatureStore,
    ledger: CounterLedger,
    entries: list[LedgerEntry],
    loaded: States,
    added: States,
    entry_type: str | None,
    advance: Callable[[int], None],
) -> int:
    """Store the new ledger entries, journal the additions, and return how many entries changed.

    An entry that has changed since it was read is skipped, and left to the backfill that changed it.
    """
    online = OnlineCounters(store)
    has_addition = (added != EMPTY).any(axis=1).tolist()
    changed = 0
    for start in range(0, len(entries), BATCH):
        ids = ledger.ids[start : start + BATCH].tolist()
        now = store.clock()
        swaps = []
        for k, id in enumerate(ids, start):
            new = loaded[k].tobytes() + encode(entries[k])
            line = encode_line(replace(counts_entry(id, added[k], now), type=entry_type)) if has_addition[k] else b""
            if line or new != ledger.stored[k]:
                swaps.append(CompareAndSwap(str(id), ITEMS, ledger.stored[k], new, line, counters.TTL))
        if swaps:
            changed += len(swaps) - len(await store.backend.swap("loaded", swaps))
            await online.catch_up(step=BULK_STEP_BYTES)  # before later lines can push these out of the stream
        advance(len(ids))
    return changed


def _whole_seconds(times: Times) -> Times:
    """Round times down to the second, as an export may have done."""
    return np.asarray(times // 1000 * 1000)
