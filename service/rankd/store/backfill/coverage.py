"""The spans of time whose events a store already has, so that a load counts no event a second time."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import msgspec

from rankd.store.backend import CompareAndSwap
from rankd.store.journal import ITEMS, JournalEntry
from rankd.store.records import encode

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

Spans = list[tuple[int, int]]  # sorted; each is the first and the last millisecond of a span

_STATE_KEY = "coverage"
_MAX_SPANS = 200
_LIVE_ROUNDING = 10_000  # live spans end at a multiple of this many milliseconds, so a worker writes only that often
_MAX_TRANSIT = 2000  # an event without a timestamp may have happened this many milliseconds before it arrived
_BEGINNING_OF_TIME = -(2**62)


class CoveredSpans(msgspec.Struct):
    """The spans of time whose events the store has, by where the events came from."""

    live: Spans = []  # the service received events
    loaded: Spans = []  # data files were loaded
    unknown: Spans = []  # before an upgrade or a restore; only the counters and histories tell what the store has


def merge_spans(spans: Iterable[tuple[int, int]]) -> Spans:
    """Sort the spans, and merge those that overlap or touch. If too many are left, merge the nearest ones too."""
    merged: Spans = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    if len(merged) <= _MAX_SPANS:
        return merged
    after_widest_gaps = sorted(range(1, len(merged)), key=lambda k: merged[k - 1][1] - merged[k][0])[: _MAX_SPANS - 1]
    starts = [0, *sorted(after_widest_gaps), len(merged)]
    return [(merged[start][0], merged[end - 1][1]) for start, end in pairwise(starts)]


def _live_span(event: JournalEntry) -> tuple[int, int]:
    """Return the span in which an export may date a live event. It may round the time down to the second."""
    first, last = (event.at - _MAX_TRANSIT, event.at) if event.timestamp is None else (event.timestamp, event.timestamp)
    return first // 1000 * 1000, (last // _LIVE_ROUNDING + 1) * _LIVE_ROUNDING


class Coverage:
    """Reads and extends a store's `CoveredSpans`."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._latest_live_span = (0, -1)  # it is known to be stored, so events inside it need no round trip

    async def read(self) -> CoveredSpans:
        """Return the covered spans. A store that has none yet gets its first ones."""
        return await self._extend(CoveredSpans())

    async def add_live(self, events: Sequence[JournalEntry]) -> None:
        """Cover the times of events that the service has received."""
        first, last = self._latest_live_span
        # `JournalEntry.time` is spelled out, because this runs for every event.
        new = {_live_span(e) for e in events if not first <= (e.at if e.timestamp is None else e.timestamp) <= last}
        if new:
            covered = await self._extend(CoveredSpans(live=list(new)))
            latest_start, _ = max(new)
            self._latest_live_span = next(span for span in covered.live if span[0] <= latest_start <= span[1])

    async def add_loaded(self, first: int, last: int) -> None:
        """Cover the span of data files that have been loaded."""
        await self._extend(CoveredSpans(loaded=[(first, last)]))

    async def add_restored(self, last: int) -> None:
        """Cover all time up to the latest event that a restore brings back."""
        await self._extend(CoveredSpans(unknown=[(_BEGINNING_OF_TIME, last)]))

    async def _extend(self, added: CoveredSpans) -> CoveredSpans:
        """Merge spans into the stored ones by compare-and-swap, and return the result."""
        backend = self._store.backend
        while True:
            (old,) = await backend.read("state", [_STATE_KEY])
            stored = msgspec.json.decode(old, type=CoveredSpans) if old else await self._first_spans()
            covered = CoveredSpans(
                live=merge_spans(stored.live + added.live),
                loaded=merge_spans(stored.loaded + added.loaded),
                unknown=merge_spans(stored.unknown + added.unknown),
            )
            new = encode(covered)
            if new == old or not await backend.swap("state", [CompareAndSwap(_STATE_KEY, ITEMS, old, new)]):
                return covered

    async def _first_spans(self) -> CoveredSpans:
        # If the store has counters already, they come from a release that recorded no coverage.
        if await self._store.sample_keys("count"):
            return CoveredSpans(unknown=[(_BEGINNING_OF_TIME, self._store.clock())])
        return CoveredSpans()
