"""Counters, in batch: the state that each had at any moment."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from rankd.features import counters
from rankd.features.counters import EMPTY, Ids, States
from rankd.features.schema import Field
from rankd.store.records import Kind
from rankd_training.data.columns import Index
from rankd_training.data.facts import Counts, Facts, Source, codes
from rankd_training.data.timeline import Timeline, Times


class CounterIds:
    """Which counters an item has: its own, one for the value that each of some fields has, and one for some labels."""

    def __init__(self, facts: Facts, ids: dict[Kind, pl.Series], fields: tuple[str, ...]) -> None:
        self._facts, self._items, self._names = facts, ids["item"], ("", *fields)
        self._own = {
            n: counters.item_counters(ids["item"], n) for n in self._names if not n or n.startswith(counters.LABEL)
        }
        self._sources: Mapping[str, Source] = {
            name: facts.source(Field(name=name, side="item", type="category"), ids)
            for name in fields
            if name not in self._own
        }

    def of(self, items: Index, times: Times) -> Ids:
        """[n, counters]."""
        found = {name: source.parsed[source.known.latest(items, times), 0] for name, source in self._sources.items()}
        return np.stack([found[name] if name in found else self._own[name][items] for name in self._names], axis=1)

    def counts(self) -> Counts:
        """All that the facts add to any counter."""
        tallies = self._facts.tallies
        arrivals, shown = tallies["arrival"].to_numpy(), (tallies["type"] == "impression").to_numpy()
        ids = self.of(codes(tallies["item"], self._items), arrivals)
        for k, name in enumerate(self._names):
            ids[:, k] *= shown | (tallies["type"] == counters.counted_type(name)).to_numpy()
            ids[:, k] *= not name or arrivals >= self._facts.counted_since(name)
        states = counters.of_events(tallies["time"].to_numpy(), ~shown)
        parts = [self._facts.counts, *(Counts(column, arrivals, states) for column in ids.T)]
        return Counts._make(map(np.concatenate, zip(*parts, strict=True)))


def states_at(counts: Counts, ids: Ids, times: Times) -> States:
    """Of counters `ids` [n, K], from all that arrived before `times` [n]."""
    wanted, owners = np.unique(ids, return_inverse=True)
    keep = np.flatnonzero(np.isin(counts.ids, wanted[wanted != 0]))
    keep = keep[np.lexsort((counts.arrivals[keep], counts.ids[keep]))]
    owner, arrivals = wanted.searchsorted(counts.ids[keep]), counts.arrivals[keep]
    starts = np.flatnonzero((np.diff(owner, prepend=-1) != 0) | (np.diff(arrivals, prepend=0) != 0))
    owner, arrivals = owner[starts], arrivals[starts]
    states = np.vstack([EMPTY, _running(counters.sum_runs(counts.states[keep], starts), owner)])
    timeline = Timeline(owner, arrivals, np.arange(1, len(states)))
    return states[timeline.latest(owners.reshape(ids.shape), times[:, None])]


def _running(states: States, owners: Index) -> States:
    """Running sums within each owner's run (Brent and Kung's scan). Not even a sum's rounding depends on later rows."""
    place = np.arange(len(owners)) - owners.searchsorted(owners) + 1
    lowest, steps = place & -place, [1 << k for k in range(int(place.max(initial=0)).bit_length())]
    up = [(step, lowest > step) for step in steps]
    down = [(step, (lowest == step) & (place > step)) for step in reversed(steps)]
    for step, mask in up + down:
        rows = np.flatnonzero(mask)
        states[rows] = counters.add(states[rows - step], states[rows])
    return states
