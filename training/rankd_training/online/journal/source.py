"""The journal as a source of samples: the rows, with the records, histories and counters that serving saw for them."""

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
from rankd.store.event_types import IDENTIFY
from rankd.store.journal import CLOCK_TOLERANCE, RankingLog
from rankd.store.records import RecordKind
from rankd_training.io.columns import Index, codes
from rankd_training.online.journal.files import ITEM_ID
from rankd_training.online.journal.join import JoinedEvents
from rankd_training.samples.point_in_time import Timeline, Times
from rankd_training.samples.source import NOT_GIVEN, CounterUpdates, FieldSource, SampleSource, kind_of

# The items of an event that counters count: those that are not over the frequency cap.
COUNTED_ITEMS = (
    pl.when(pl.col("uncounted").is_null()).then("items").otherwise(pl.col("items").list.set_difference("uncounted"))
)
_NO_ROWS = pl.DataFrame(schema={"user": pl.String, "item": pl.String, "inline": pl.String})
_NEVER = 2**62
_decode_log = msgspec.json.Decoder(RankingLog).decode
_decode_features = msgspec.json.Decoder(dict[str, object]).decode


def decode_ranking_log(text: str | None) -> RankingLog:
    """Decode a ranking's data. Data that cannot be read, such as a number of thousands of digits, counts as empty.

    A caller chose that data, so it must not be able to stop the loop.
    """
    try:
        return _decode_log(text or "")
    except ValueError, RecursionError:
        return RankingLog(None, None)


def history_entries(entries: pl.DataFrame) -> pl.DataFrame:
    """Return what the entries add to users' histories, as `user`, `item`, `time`, `arrival`, `type` and `data`.

    `data` is the event's deduplication key. An event that came twice counts from its first arrival.
    """
    is_event = pl.col("kind") == "event"
    in_history = (pl.col("kind") == "history") | (is_event & (pl.col("type") != IDENTIFY))
    found = entries.filter(in_history, pl.col("data").is_not_null()).with_columns(pl.col("type").fill_null(CLICK))
    # An event's timestamp is this far ahead of its arrival only if the service's clock was ahead too.
    ahead = is_event & (pl.col("timestamp") > pl.col("at") + CLOCK_TOLERANCE)
    time = pl.when(ahead).then("at").otherwise(pl.coalesce("timestamp", "at"))
    found = found.select("user", "data", "type", item="items", time=time, arrival="at")
    return found.explode("item").unique(["user", "item", "data", "type"], keep="first", maintain_order=True)


class JournalSource(SampleSource):
    """The `SampleSource` of some journal entries. A value that its field cannot read is missing, as in serving."""

    has_own_ids = True

    def __init__(self, entries: pl.DataFrame, counted: dict[str, int], joined: JoinedEvents | None = None) -> None:
        """`entries` are all that made the store's contents, in the order of arrival.

        `counted` says since when each item field has had counters. Without `joined` there are no rows.
        """
        self._entries = entries
        self._counted = counted
        self._versions: dict[RecordKind, tuple[Index, Times, list[dict[str, object]]]] = {}
        self.only_clicks = joined.only_clicks if joined else False
        rows = joined.rows if joined else _NO_ROWS

        # The rows of a request share its log, so each distinct one is decoded once. The first is the empty log.
        texts = pl.concat([pl.Series("inline", [None], pl.String), rows["inline"]]).unique(maintain_order=True)
        self._logs = [decode_ranking_log(text) for text in texts]
        self._log_of_row = codes(rows["inline"], texts)
        self.rows = rows.drop("inline")
        if any(log.history is not None for log in self._logs):
            histories = pl.Series([log.history for log in self._logs], dtype=pl.List(pl.String))
            self.rows = self.rows.with_columns(history=histories.gather(self._log_of_row))

        self.clicks = history_entries(entries.join(rows.select("user").unique(), "user", "semi", maintain_order="left"))
        self.counted_events = (
            entries.filter(pl.col("kind").is_in(["event", "tally"]), pl.col("items").list.len() > 0)
            .select("type", item=COUNTED_ITEMS, time=pl.min_horizontal("timestamp", "at"), arrival="at")
            .explode("item")
            .drop_nulls("item")
        )
        added = entries.filter(kind="counts")
        states = added["state"].list.to_array(WIDTH).to_numpy().reshape(-1, WIDTH)
        self.counts = CounterUpdates(added["request"].cast(pl.UInt64).to_numpy(), added["at"].to_numpy(), states)

    def counted_since(self, name: str) -> int:
        return self._counted.get(name, _NEVER)

    def read_field(self, field: Field, ids: dict[RecordKind, pl.Series]) -> FieldSource:
        kind = kind_of(field)
        owners, since, records = self._record_versions(kind, ids[kind])
        if field.side != kind:  # Only requests give the values of context and candidate fields.
            owners, since, records = owners[:0], since[:0], []
        if kind == "user":
            # An older log has no `context`, and holds those values in `user`.
            inline = [log.user if field.side == "user" or log.context is None else log.context for log in self._logs]
            inline_of_row = self._log_of_row
        else:
            inline, inline_of_row = self._inline_candidates
        given = [k for k, features in enumerate(inline) if field.name in features]
        values = [record.get(field.name) for record in records] + [inline[k][field.name] for k in given]
        parsed, value_codes = _parse_distinct(field, values)
        inline_codes = np.full(len(inline), NOT_GIVEN, np.intp)
        inline_codes[given] = value_codes[len(records) :]
        return FieldSource(parsed, inline_codes[inline_of_row], Timeline(owners, since, value_codes[: len(records)]))

    @cached_property
    def _inline_candidates(self) -> tuple[list[dict[str, object]], Index]:
        """The features that requests gave with their candidates, and each row's index into them.

        Drawn negatives have no such features, so where clicks are the rows, the clicks get none either.
        """
        inline: list[dict[str, object]] = [{}]
        inline_of_row = np.zeros(len(self.rows), np.intp)
        if not self.only_clicks and any(log.candidates for log in self._logs):
            for row, (log, item) in enumerate(zip(self._log_of_row.tolist(), self.rows["item"].to_list(), strict=True)):
                if features := self._logs[log].candidates.get(item):
                    inline_of_row[row] = len(inline)
                    inline.append(features)
        return inline, inline_of_row

    def _record_versions(self, kind: RecordKind, ids: pl.Series) -> tuple[Index, Times, list[dict[str, object]]]:
        """Return every version of the records of these ids: whose it is, since when it holds, and its features."""
        if kind not in self._versions:
            key = pl.col("user") if kind == "user" else ITEM_ID
            writes = self._entries.filter(kind=kind).select("at", "data", key=key)
            writes = writes.with_columns(owner=codes(writes["key"], ids)).filter(pl.col("owner") != 0)
            records = [_decode_features(data) if data else {} for data in writes["data"]]
            since = writes["at"].to_numpy() - 1  # A request in the very millisecond of a write sees it.
            self._versions[kind] = writes["owner"].to_numpy(), since, records
        return self._versions[kind]


def _parse_distinct(field: Field, values: Sequence[object]) -> tuple[NDArray[Any], Index]:
    """Parse each distinct value once. Return the parsed values, with the missing one first, and each value's index."""
    code_of: dict[object, int] = {None: 0}
    distinct: list[object] = [None]
    value_codes = []
    for value in values:
        key = value if value is None or type(value) is str else msgspec.json.encode(value)
        code = code_of.setdefault(key, len(distinct))
        if code == len(distinct):
            distinct.append(value)
        value_codes.append(code)
    return parse(field, distinct, strict=False), np.array(value_codes, np.intp)
