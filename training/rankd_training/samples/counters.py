"""Counters, in batch: the state that each had at any moment."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features import counters
from rankd.features.counters import EMPTY, WIDTH, Ids, States
from rankd.features.schema import Field
from rankd.features.vocabulary import Vocabulary
from rankd.store.records import Kind
from rankd_training.io.columns import Index, codes
from rankd_training.samples.point_in_time import ALWAYS, Timeline, Times
from rankd_training.samples.source import CounterUpdates, SampleSource

AT_ONCE = 500_000  # events; each takes several hundred bytes while it is added up


class _Counter:
    """One of an item's counters: its own, that for a label, or that for the value which it has in a field."""

    def __init__(self, facts: SampleSource, ids: dict[Kind, pl.Series], name: str) -> None:
        self.type, self.since = counters.counted_type(name), facts.counted_since(name) if name else ALWAYS
        self._known: Timeline | None = None
        if name and not name.startswith(counters.LABEL):
            parsed, _, self._known = facts.source(Field(name=name, side="item", type="category"), ids)
            self._ids: Ids = parsed[:, 0]
        else:
            self._ids = counters.item_counters(ids["item"], name)

    def ids(self, rows: pl.DataFrame) -> Ids:
        """For rows of an item and an arrival."""
        items = rows["item"].to_numpy()
        return self._ids[items if self._known is None else self._known.latest(items, rows["arrival"].to_numpy())]

    def shares(self, rows: pl.DataFrame, count: int) -> NDArray[np.uint16]:
        """Which of `count` shares each row's id is in. One share is added up at a time."""
        found = [(self.ids(part) % np.uint64(count)).astype(np.uint16) for part in rows.iter_slices(AT_ONCE)]
        return np.concatenate([np.zeros(0, np.uint16), *found])


class BatchCounters:
    """It keeps only what it needs of the facts."""

    def __init__(self, facts: SampleSource, ids: dict[Kind, pl.Series], fields: tuple[str, ...]) -> None:
        self._counters, self._given = [_Counter(facts, ids, name) for name in ("", *fields)], facts.counts
        self._tallies = facts.tallies.select("time", "arrival", "type", item=codes(facts.tallies["item"], ids["item"]))

    def _shares(self, counter: _Counter, count: int) -> Iterator[CounterUpdates]:
        """What the events add to the ids of each share."""
        shares = counter.shares(self._tallies, count)
        for share in range(count):
            events = self._tallies[np.flatnonzero(shares == share)]
            events = events.filter(
                pl.col("type").is_in(["impression", counter.type]), pl.col("arrival") >= counter.since
            )
            states = counters.of_events(events["time"].to_numpy(), (events["type"] != "impression").to_numpy())
            yield CounterUpdates(counter.ids(events), events["arrival"].to_numpy(), states)

    def totals(self) -> CounterUpdates:
        """Every counter after all that the facts add to it, with the last arrival."""
        shares = (part for c in self._counters for part in self._shares(c, 1 + len(self._tallies) // AT_ONCE))
        return _summed(CounterUpdates._make(map(np.concatenate, zip(self._given, *map(_summed, shares), strict=True))))

    def as_of(self, rows: pl.DataFrame) -> NDArray[np.float32]:
        """[·, rows, counters] for rows of an item, a moment `now`, and an `arrival`: they count what came before it."""
        found = np.empty((WIDTH, len(rows), len(self._counters)), np.float32)
        count = 1 + max(len(rows), len(self._tallies)) // AT_ONCE
        for k, counter in enumerate(self._counters):
            shares = counter.shares(rows, count)
            for share, added in enumerate(self._shares(counter, count)):
                own, given = rows[index := np.flatnonzero(shares == share)], self._given.ids % np.uint64(count) == share
                counts = CounterUpdates._make(
                    np.concatenate([a[given], b]) for a, b in zip(self._given, added, strict=True)
                )
                states = _states_at(counts, counter.ids(own), own["arrival"].to_numpy())
                found[:, index, k] = counters.as_of(states, own["now"].to_numpy())
        return found


class RowCounts:
    """The counters of some rows. They are worked out when first read, by when the files' text has left the memory."""

    def __init__(self, source: BatchCounters | None, rows: pl.DataFrame) -> None:
        self._source, self._rows = source, rows

    @cached_property
    def array(self) -> NDArray[np.float32]:
        source, self._source = self._source, None
        return source.as_of(self._rows) if source else np.zeros((0, len(self._rows), 0), np.float32)


def _summed(counts: CounterUpdates) -> CounterUpdates:
    ids, states = counters.totals(counts.ids, counts.states)
    arrivals, real = np.full(len(ids), ALWAYS), counts.ids != 0
    np.maximum.at(arrivals, ids.searchsorted(counts.ids[real]), counts.arrivals[real])
    return CounterUpdates(ids, arrivals, states)


def _states_at(counts: CounterUpdates, ids: Ids, times: Times) -> States:
    """From all that arrived before each time."""
    wanted, owners = np.unique(ids, return_inverse=True)
    owner = Vocabulary(wanted, 0).rows(counts.ids, -1)
    keep = np.flatnonzero((owner >= 0) & (counts.ids != 0))
    keep = keep[np.lexsort((counts.arrivals[keep], owner[keep]))]
    owner, arrivals = owner[keep], counts.arrivals[keep]
    starts = np.flatnonzero((np.diff(owner, prepend=-1) != 0) | (np.diff(arrivals, prepend=0) != 0))
    owner, arrivals = owner[starts], arrivals[starts]
    states = np.vstack([EMPTY, _running(counters.sum_runs(counts.states.take(keep, 0), starts), owner)])
    return states.take(Timeline(owner, arrivals, np.arange(1, len(states))).latest(owners, times), 0)


def _running(states: States, owners: Index) -> States:
    """Running sums within each owner's run (Brent and Kung's scan). Not even a sum's rounding depends on later rows."""
    place = np.arange(len(owners)) - owners.searchsorted(owners) + 1
    lowest, steps = place & -place, [1 << k for k in range(int(place.max(initial=0)).bit_length())]
    up = [(step, lowest > step) for step in steps]
    down = [(step, (lowest == step) & (place > step)) for step in reversed(steps)]
    for step, mask in up + down:
        rows = np.flatnonzero(mask)
        states[rows] = counters.add(states.take(rows - step, 0), states.take(rows, 0))
    return states
