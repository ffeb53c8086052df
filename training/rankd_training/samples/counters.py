"""The batch driver of the live counters: it computes the state that each counter had at any past moment.

`rankd.features.counters` defines the counters for this driver and for the store's. To bound the memory, the counters'
ids are hashed into shards, and one shard's events are added up at a time.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features import counters
from rankd.features.counters import EMPTY, WIDTH, Ids, States
from rankd.features.schema import Field
from rankd.features.vocabulary import Vocabulary
from rankd.store.records import RecordKind
from rankd_training.io.columns import Index, codes
from rankd_training.samples.point_in_time import ALWAYS, Timeline, Times
from rankd_training.samples.source import CounterUpdates, SampleSource

_SHARD_EVENTS = 500_000  # each event takes several hundred bytes while it is added up


class ItemCounter:
    """One of the counters that an item reads, by its name.

    The empty name is the item's own click counter. A label's name gives the item's counter for that label, and a
    field's name gives the counter that all items with the same value in that field share.
    """

    def __init__(self, source: SampleSource, ids: dict[RecordKind, pl.Series], name: str) -> None:
        self.type = counters.counted_type(name)
        self.since = source.counted_since(name) if name else ALWAYS
        self._stored: Timeline | None = None
        if name and not name.startswith(counters.LABEL_PREFIX):
            parsed, _, self._stored = source.read_field(Field(name=name, side="item", type="category"), ids)
            self._ids: Ids = parsed[:, 0]
        else:
            self._ids = counters.item_counters(ids["item"], name)

    def ids(self, rows: pl.DataFrame) -> Ids:
        """Return the counter's id for each row's `item`, going by the item's features at the row's `arrival`."""
        items = rows["item"].to_numpy()
        return self._ids[items if self._stored is None else self._stored.latest(items, rows["arrival"].to_numpy())]

    def shards(self, rows: pl.DataFrame, count: int) -> NDArray[np.uint16]:
        """Return which of `count` shards each row's counter is in."""
        found: list[NDArray[np.uint16]] = [np.zeros(0, np.uint16)]
        found += [(self.ids(part) % np.uint64(count)).astype(np.uint16) for part in rows.iter_slices(_SHARD_EVENTS)]
        return np.concatenate(found)


class BatchCounters:
    """Computes counters from a source's events. It keeps no reference to the source, so that the rest can be freed."""

    def __init__(self, source: SampleSource, ids: dict[RecordKind, pl.Series], fields: tuple[str, ...]) -> None:
        self._counters = [ItemCounter(source, ids, name) for name in ("", *fields)]
        self._given = source.counts
        events = source.counted_events
        self._events = events.select("time", "arrival", "type", item=codes(events["item"], ids["item"]))

    def _updates_by_shard(self, counter: ItemCounter, count: int) -> Iterator[CounterUpdates]:
        """Yield, for each of `count` shards in turn, what each of its events adds to the counter."""
        shards = counter.shards(self._events, count)
        for shard in range(count):
            events = self._events[np.flatnonzero(shards == shard)]
            events = events.filter(
                pl.col("type").is_in(["impression", counter.type]), pl.col("arrival") >= counter.since
            )
            states = counters.event_states(events["time"].to_numpy(), (events["type"] != "impression").to_numpy())
            yield CounterUpdates(counter.ids(events), events["arrival"].to_numpy(), states)

    def totals(self) -> CounterUpdates:
        """Return every counter's final state, with the arrival of the last event that it counted."""
        count = 1 + len(self._events) // _SHARD_EVENTS
        shards = (updates for counter in self._counters for updates in self._updates_by_shard(counter, count))
        return _sum_by_id(_concatenate(self._given, *map(_sum_by_id, shards)))

    def as_of(self, rows: pl.DataFrame) -> NDArray[np.float32]:
        """Do the point-in-time join: return [WIDTH, rows, counters] for rows with `item`, `arrival` and `now`.

        A row's counters hold the events that arrived before its `arrival`, decayed to the moment `now`.
        """
        found = np.empty((WIDTH, len(rows), len(self._counters)), np.float32)
        count = 1 + max(len(rows), len(self._events)) // _SHARD_EVENTS
        for k, counter in enumerate(self._counters):
            shards = counter.shards(rows, count)
            for shard, added in enumerate(self._updates_by_shard(counter, count)):
                index: Index = np.flatnonzero(shards == shard)
                asking = rows[index]
                in_shard: NDArray[np.bool_] = self._given.ids % np.uint64(count) == shard
                updates = _concatenate(CounterUpdates._make(column[in_shard] for column in self._given), added)
                states = _states_at(updates, counter.ids(asking), asking["arrival"].to_numpy())
                found[:, index, k] = counters.as_of(states, asking["now"].to_numpy())
        return found


class LazyCounters:
    """The counters of some rows. They are computed when first read, by which time the files' text has been freed."""

    def __init__(self, source: BatchCounters | None, rows: pl.DataFrame) -> None:
        self._source = source
        self._rows = rows

    @cached_property
    def array(self) -> NDArray[np.float32]:
        """Compute the counters, and let go of the events. A model without counters gets an empty array."""
        source, self._source = self._source, None
        return source.as_of(self._rows) if source else np.zeros((0, len(self._rows), 0), np.float32)


def _concatenate(*parts: CounterUpdates) -> CounterUpdates:
    return CounterUpdates._make(np.concatenate(columns) for columns in zip(*parts, strict=True))


def _sum_by_id(updates: CounterUpdates) -> CounterUpdates:
    """Merge each counter's updates into one, which arrives with the last of them. The id 0 is no counter."""
    ids, states = counters.sum_by_id(updates.ids, updates.states)
    arrivals = np.full(len(ids), ALWAYS)
    real: NDArray[np.bool_] = updates.ids != 0
    places: Index = ids.searchsorted(updates.ids[real])
    np.maximum.at(arrivals, places, updates.arrivals[real])
    return CounterUpdates(ids, arrivals, states)


def _states_at(updates: CounterUpdates, ids: Ids, times: Times) -> States:
    """Return the state of each of the counters `ids`, from all the updates that arrived before its time."""
    wanted, asked = np.unique(ids, return_inverse=True)
    owners: Index = Vocabulary(wanted, 0).rows(updates.ids, -1)
    keep: Index = np.flatnonzero((owners >= 0) & (updates.ids != 0))
    order: Index = np.lexsort((updates.arrivals[keep], owners[keep]))
    keep = keep[order]
    owners = owners[keep]
    arrivals: Times = updates.arrivals[keep]
    # The updates that one counter got in one moment are summed first.
    is_start: NDArray[np.bool_] = np.diff(owners, prepend=-1) != 0
    is_start |= np.diff(arrivals, prepend=0) != 0
    starts: NDArray[np.intp] = np.flatnonzero(is_start)
    owners, arrivals = owners[starts], arrivals[starts]
    states = counters.sum_runs(updates.states.take(keep, 0), starts)
    states = np.vstack([EMPTY, _prefix_sums(states, owners)])
    timeline = Timeline(owners, arrivals, np.arange(1, len(states)))
    return states.take(timeline.latest(asked, times), 0)


def _prefix_sums(states: States, owners: Index) -> States:
    """Replace the states by their running sums within each of the sorted `owners`.

    This is Brent and Kung's scan, in which not even the rounding of a sum depends on later rows.
    """
    place: Index = np.arange(1, len(owners) + 1) - owners.searchsorted(owners)
    lowest_bit: Index = place & -place
    steps = [1 << k for k in range(int(place.max(initial=0)).bit_length())]
    up = [(step, lowest_bit > step) for step in steps]
    down = [(step, (lowest_bit == step) & (place > step)) for step in reversed(steps)]
    for step, mask in up + down:
        rows = np.flatnonzero(mask)
        states[rows] = counters.add(states.take(rows - step, 0), states.take(rows, 0))
    return states
