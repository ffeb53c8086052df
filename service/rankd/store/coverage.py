"""The spans of time whose events a store already has, so that a load counts no event a second time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import msgspec

from rankd.store.backend import CompareAndSwap
from rankd.store.journal import ITEMS, JournalEntry
from rankd.store.records import encode

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

Spans = list[tuple[int, int]]  # each from its first to its last millisecond, in order

_KEY = "coverage"
_MAX_SPANS = 200  # beyond these, the nearest are joined
_GRAIN = 10_000  # live traffic is noted up to the next multiple, so a worker writes once in this many milliseconds
_TRAVEL = 2000  # an event without a timestamp may have happened this long before it arrived
_EVER = -(2**62)


class CoveredSpans(msgspec.Struct):
    live: Spans = []  # in which the service received events
    loaded: Spans = []  # of the files that were loaded
    unknown: Spans = []  # from before an upgrade or a restore: only the counters and histories tell what they hold


def joined(spans: Iterable[tuple[int, int]]) -> Spans:
    runs: Spans = []
    for first, last in sorted(spans):
        if runs and first <= runs[-1][1] + 1:
            runs[-1] = runs[-1][0], max(last, runs[-1][1])
        else:
            runs.append((first, last))
    if len(runs) <= _MAX_SPANS:
        return runs
    widest = sorted(range(1, len(runs)), key=lambda k: runs[k - 1][1] - runs[k][0])[: _MAX_SPANS - 1]
    return [(runs[start][0], runs[end - 1][1]) for start, end in pairwise([0, *sorted(widest), len(runs)])]


def _span(entry: JournalEntry) -> tuple[int, int]:
    """An export may round the event's time down to the second."""
    first, last = (entry.at - _TRAVEL, entry.at) if entry.timestamp is None else (entry.timestamp, entry.timestamp)
    return first // 1000 * 1000, (last // _GRAIN + 1) * _GRAIN


class Coverage:
    def __init__(self, store: FeatureStore) -> None:
        self._store, self._noted = store, (0, -1)

    async def read(self) -> CoveredSpans:
        return await self._change(lambda _: None)

    async def add_live(self, entries: Sequence[JournalEntry]) -> None:
        first, last = self._noted
        if new := {_span(e) for e in entries if not first <= (e.at if e.timestamp is None else e.timestamp) <= last}:
            covered = await self._change(lambda c: setattr(c, "live", joined([*c.live, *new])))
            latest = max(new)
            self._noted = next(span for span in covered.live if span[0] <= latest[0] <= span[1])

    async def add_loaded(self, first: int, last: int) -> None:
        await self._change(lambda c: setattr(c, "loaded", joined([*c.loaded, (first, last)])))

    async def add_restored(self, last: int) -> None:
        await self._change(lambda c: setattr(c, "unknown", joined([*c.unknown, (_EVER, last)])))

    async def _change(self, change: Callable[[CoveredSpans], None]) -> CoveredSpans:
        store = self._store
        while True:
            (old,) = await store.backend.read("state", [_KEY])
            if old:
                covered = msgspec.json.decode(old, type=CoveredSpans)
            else:  # counters that are older than this note come from a release that kept none
                covered = CoveredSpans(unknown=[(_EVER, store.clock())] if await store.sample("count") else [])
            change(covered)
            if (new := encode(covered)) == old or not await store.backend.swap(
                "state", [CompareAndSwap(_KEY, ITEMS, old, new)]
            ):
                return covered
