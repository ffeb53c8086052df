"""The facts of some journal entries. A value that a field cannot read is missing, as it is in serving."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.counters import WIDTH
from rankd.features.parsing import parse
from rankd.features.schema import CLICK, Field
from rankd.store.corrections import CLOCK_TOLERANCE
from rankd.store.event_types import EventTypes
from rankd.store.history import NOT_KEPT
from rankd.store.journal import RankingLog
from rankd.store.records import Kind
from rankd_training.io.columns import Index, codes
from rankd_training.online.journal.join import JoinedEvents
from rankd_training.samples.attribution import role
from rankd_training.samples.point_in_time import Timeline, Times
from rankd_training.samples.source import NOT_GIVEN, CounterUpdates, FieldSource, SampleSource, kind_of

_NO_ROWS = pl.DataFrame(schema={"user": pl.String, "item": pl.String, "inline": pl.String})
_NEVER = 2**62
COUNTED_ITEMS = (
    pl.when(pl.col("uncounted").is_null()).then("items").otherwise(pl.col("items").list.set_difference("uncounted"))
)
_decode_inline, _read_record = msgspec.json.Decoder(RankingLog).decode, msgspec.json.Decoder(dict[str, object]).decode


def read_inline(text: str | None) -> RankingLog:
    """What cannot be read, such as a number of thousands of digits, must not stop the loop."""
    try:
        return _decode_inline(text or "")
    except ValueError, RecursionError:
        return RankingLog(None, None)


def with_roles(frame: pl.DataFrame, types: EventTypes) -> pl.DataFrame:
    """Entries from the store, with each event's role as its type. That is how the journal's files hold them."""
    return frame.with_columns(type=pl.when(kind="event").then(role(types)).otherwise("type"))


def history_entries(frame: pl.DataFrame) -> pl.DataFrame:
    """user, item, time, arrival, type, and `data`, the identity. An entry that came twice counts from the first."""
    clicked = (pl.col("kind") == "history") | ((pl.col("kind") == "event") & ~pl.col("type").is_in(NOT_KEPT))
    found = frame.filter(clicked, pl.col("data").is_not_null())
    found = found.with_columns(pl.col("type").fill_null(CLICK))
    # An event's timestamp is this far ahead of its arrival only if the service's clock was ahead too.
    ahead = (pl.col("kind") == "event") & (pl.col("timestamp") > pl.col("at") + CLOCK_TOLERANCE)
    time = pl.when(ahead).then("at").otherwise(pl.coalesce("timestamp", "at"))
    found = found.select("user", "data", "type", item="items", time=time, arrival="at")
    return found.explode("item").unique(["user", "item", "data", "type"], keep="first", maintain_order=True)


class JournalSource(SampleSource):
    has_own_ids = True

    def __init__(self, frame: pl.DataFrame, counted: dict[str, int], joined: JoinedEvents | None = None) -> None:
        """`frame` holds all that made the store's contents, in the order of arrival."""
        self._frame, self._counted = frame, counted
        self._records: dict[Kind, tuple[Index, Times, list[dict[str, object]]]] = {}
        rows, self.only_clicks = (joined.rows, joined.only_clicks) if joined else (_NO_ROWS, False)
        texts = pl.concat([pl.Series("inline", [None], pl.String), rows["inline"]]).unique(maintain_order=True)
        self._inline = [read_inline(text) for text in texts]
        self._which, self.rows = codes(rows["inline"], texts), rows.drop("inline")
        if any(inline.history is not None for inline in self._inline):
            given = pl.Series([inline.history for inline in self._inline], dtype=pl.List(pl.String))
            self.rows = self.rows.with_columns(history=given.gather(self._which))
        self.clicks = history_entries(frame.join(rows.select("user").unique(), "user", "semi", maintain_order="left"))
        self.tallies = (
            frame.filter(pl.col("kind").is_in(["event", "tally"]), pl.col("items").list.len() > 0)
            .select("type", item=COUNTED_ITEMS, time=pl.min_horizontal("timestamp", "at"), arrival="at")
            .explode("item")
            .drop_nulls("item")
        )
        added = frame.filter(kind="counts")
        states = added["state"].list.to_array(WIDTH).to_numpy().reshape(-1, WIDTH)
        self.counts = CounterUpdates(added["request"].cast(pl.UInt64).to_numpy(), added["at"].to_numpy(), states)

    def counted_since(self, name: str) -> int:
        return self._counted.get(name, _NEVER)

    def read_field(self, field: Field, ids: dict[Kind, pl.Series]) -> FieldSource:
        kind = kind_of(field)
        owners, since, records = self._stored(kind, ids[kind])
        if field.side != kind:
            owners, since, records = owners[:0], since[:0], []
        own, places = self._candidates
        if kind == "user":
            own = [i.user if field.side == "user" or i.context is None else i.context for i in self._inline]
            places = self._which
        given = [k for k, values in enumerate(own) if field.name in values]
        parsed, found = _parsed(field, [record.get(field.name) for record in (*records, *(own[k] for k in given))])
        own_codes = np.full(len(own), NOT_GIVEN, np.intp)
        own_codes[given] = found[len(records) :]
        return FieldSource(parsed, own_codes[places], Timeline(owners, since, found[: len(records)]))

    @cached_property
    def _candidates(self) -> tuple[list[dict[str, object]], Index]:
        """Candidates' own features, and which are each row's. Drawn negatives have none, so their clicks get none."""
        own: list[dict[str, object]] = [{}]
        places = np.zeros(len(self.rows), np.intp)
        if not self.only_clicks and any(inline.candidates for inline in self._inline):
            for row, (which, item) in enumerate(zip(self._which.tolist(), self.rows["item"].to_list(), strict=True)):
                if features := self._inline[which].candidates.get(item):
                    places[row] = len(own)
                    own.append(features)
        return own, places

    def _stored(self, kind: Kind, ids: pl.Series) -> tuple[Index, Times, list[dict[str, object]]]:
        """Every version of the records in use. A request in the very moment of a write sees it."""
        if kind not in self._records:
            key = pl.col("user") if kind == "user" else pl.col("items").list.first()
            versions = self._frame.filter(kind=kind).select("at", "data", key=key)
            versions = versions.with_columns(owner=codes(versions["key"], ids)).filter(pl.col("owner") != 0)
            records = [_read_record(data) if data else {} for data in versions["data"]]
            self._records[kind] = versions["owner"].to_numpy(), versions["at"].to_numpy() - 1, records
        return self._records[kind]


def _parsed(field: Field, values: Sequence[object]) -> tuple[NDArray[Any], Index]:
    """The missing value and then each distinct one, parsed; and the code of each value."""
    numbers: dict[object, int] = {None: 0}
    distinct: list[object] = [None]
    found = []
    for value in values:
        key = value if value is None or type(value) is str else msgspec.json.encode(value)
        found.append(code := numbers.setdefault(key, len(distinct)))
        if code == len(distinct):
            distinct.append(value)
    return parse(field, distinct, strict=False), np.array(found, np.intp)
