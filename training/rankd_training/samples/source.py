"""`SampleSource`, the interface that samples are built from. Files and the journal each implement it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.counters import WIDTH, Ids, States
from rankd.features.schema import Field
from rankd.store.records import RecordKind
from rankd_training.io.columns import Index, uniques
from rankd_training.samples.point_in_time import Timeline, Times

NOT_GIVEN = -1  # the inline code of a row that has no value of its own


class FieldSource(NamedTuple):
    """One field's values, dictionary-encoded. A code is an index into `parsed`, and 0 is the missing value."""

    parsed: NDArray[Any]
    inline: Index | None  # the code that each row itself gives, or NOT_GIVEN; None if no row can give one
    stored: Timeline  # the code that each user or item had in the feature store, over time


class CounterUpdates(NamedTuple):
    """Additions to counters. Each state is added to the counter of its id at the time of its arrival."""

    ids: Ids
    arrivals: Times
    states: States


NO_COUNTS = CounterUpdates(np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros((0, WIDTH)))


class SampleSource(ABC):
    """Labelled rows, with the features, clicks and counted events that a point-in-time join may give them.

    A row sees only what had its `arrival` before the row's `time`. The `time` of a click or a counted event is the one
    that its sender gave it.

    `rows` has the columns `row` and `part`, and those of the following that apply:

    - `user`, `item`, `time`, `request`, `position`, `weight` and the labels, as in `EventTable.roles`.
    - `now`, the moment from which ages are measured, if that is not `time`.
    - `history`, the history that the request brought, newest first.
    - `page`, which tells apart the rankings that share a request id.
    """

    rows: pl.DataFrame
    clicks: pl.DataFrame  # the entries of histories: user, item, time, arrival, type
    counted_events: pl.DataFrame  # the events that counters count: item, time, arrival, type
    counts: CounterUpdates = NO_COUNTS  # what the counters hold besides those events
    only_clicks: bool  # every row is a click, so negatives must be drawn
    has_own_ids = False  # a row may give the id feature a value inline, as a request may

    @abstractmethod
    def read_field(self, field: Field, ids: dict[RecordKind, pl.Series]) -> FieldSource:
        """Return a field's values. Users and items are numbered by their position in `ids`."""

    @abstractmethod
    def counted_since(self, name: str) -> int:
        """Return the time from which the counter of this item field or label has been kept."""

    def history_entries(self, event_type: str) -> pl.DataFrame:
        """Return the entries of one type's histories, with the columns of `clicks`."""
        return self.clicks.filter(type=event_type)

    def ids(self) -> dict[RecordKind, pl.Series]:
        """Return the distinct ids of the users and of the items in use. Each list starts with null, for no id."""
        brought = [self.rows["history"].explode()] if "history" in self.rows.schema else []
        return {
            "user": self._distinct_ids("user"),
            "item": self._distinct_ids("item", *brought, self.counted_events["item"]),
        }

    def _distinct_ids(self, kind: RecordKind, *more: pl.Series) -> pl.Series:
        columns = [pl.Series([None], dtype=pl.String)]
        columns += [frame[kind] for frame in (self.clicks, self.rows) if kind in frame]
        return uniques(pl.concat(uniques(column).cast(pl.String) for column in (*columns, *more)))


def kind_of(field: Field) -> RecordKind:
    """Tell whether a field belongs to the user side, as context does too, or to the item side."""
    return "user" if field.side in ("user", "context") else "item"
