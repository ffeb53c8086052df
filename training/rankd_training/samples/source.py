"""What samples are built from. Files and the journal each give their contents this shape."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.counters import WIDTH, Ids, States
from rankd.features.ids import MISSING_ID
from rankd.features.schema import Field
from rankd.store.records import Kind
from rankd_training.io.columns import Index, uniques
from rankd_training.samples.point_in_time import Timeline, Times

NOT_GIVEN = -1


class FieldSource(NamedTuple):
    """One field's values. Codes index `parsed`, where 0 is the missing value."""

    parsed: NDArray[Any]
    own: Index | None  # each row's own code, or NOT_GIVEN; None if no row can have one
    known: Timeline  # the code that each user or item has in the store, over time


class CounterUpdates(NamedTuple):
    """States that are added to counters, each when it arrives."""

    ids: Ids
    arrivals: Times
    states: States


NO_COUNTS = CounterUpdates(np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros((0, WIDTH)))


class SampleSource(ABC):
    """A row sees what arrived before its `time`. Other times are the senders'."""

    # row and part; and those that apply of: user, item, time, request, position, weight, the labels as in `Events`,
    # now (the moment for ages, if not `time`), history (the request's own, newest first) and page (of its request)
    rows: pl.DataFrame
    clicks: pl.DataFrame  # user, item, time, arrival, type: the entries of histories
    tallies: pl.DataFrame  # item, time, arrival, type: the events that counters count
    counts: CounterUpdates = NO_COUNTS  # what else they hold
    only_clicks: bool  # the rows need drawn negatives
    has_own_ids = False  # a row's own values may hold the feature of an id, as a request's inline ones may

    @abstractmethod
    def source(self, field: Field, ids: dict[Kind, pl.Series]) -> FieldSource:
        """Users and items go by their position in `ids`."""

    @abstractmethod
    def counted_since(self, name: str) -> int:
        """From when counters were kept for the values of an item field."""

    def ids(self) -> dict[Kind, pl.Series]:
        """Null, and then every id in use."""
        items = [self.rows["history"].explode()] if "history" in self.rows.schema else []
        found: dict[Kind, list[pl.Series]] = {"user": [], "item": [*items, self.tallies["item"]]}
        for kind, parts in found.items():
            parts[:0] = [pl.Series([None], dtype=pl.String), *(f[kind] for f in (self.clicks, self.rows) if kind in f)]
        return {kind: uniques(pl.concat(uniques(x).cast(pl.String) for x in parts)) for kind, parts in found.items()}


def kind_of(field: Field) -> Kind:
    """Whom the field describes."""
    return "user" if field.side in ("user", "context") else "item"


def stacked(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """Parsed values of one field."""
    width, blank = max(part.shape[1] for part in parts), MISSING_ID if parts[0].dtype == np.uint64 else np.nan
    return np.concatenate([np.pad(p, ((0, 0), (0, width - p.shape[1])), constant_values=blank) for p in parts])
