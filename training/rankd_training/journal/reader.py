"""Going through the journal's files in order, at a cost for each period that does not grow with those before it."""

from collections import Counter

import msgspec
import numpy as np
import polars as pl

from rankd.clock import DAY, HOUR
from rankd.features import counters
from rankd.features.parsing import parse
from rankd.features.schema import CLICK, MAX_HISTORY, Field
from rankd.store.history import HISTORY_LIFE, ITEM_END
from rankd_training.data.counts import BatchCounters
from rankd_training.journal.facts import JournalFacts, history_entries, read_inline
from rankd_training.journal.files import NOTHING, JournalFiles, entries, write
from rankd_training.journal.join import Joined, Labels, Span, join

_NO_RANKING = pl.col("kind") != "ranking"


def earliest_needed(span_start: int, window: int) -> int:
    """A ranking may come this long before its impression."""
    return span_start - max(HOUR, window)


def join_files(files: JournalFiles, events: pl.DataFrame, start: int, span: Span, labels: Labels = ()) -> Joined:
    """`events` are all from `start` until the span's window closes. Their rankings and later labels are looked up."""
    end, unnamed = span.end + span.window, pl.col("request").is_null()
    requests, users = (
        keys.drop_nulls().unique().implode() for keys in (events["request"], events.filter(unnamed)["user"])
    )
    rankings = files.scan(start, end).filter(
        ~_NO_RANKING, pl.col("request").is_in(requests) | pl.col("user").is_in(users)
    )
    if (last := span.end + max((label.window for label in labels), default=0)) > end:
        later, labelled = files.scan(end, last).filter(kind="event"), pl.col("type").is_in([x.name for x in labels])
        # One without a request id goes to the user's last impression of the item, which may be later too.
        users = later.filter(labelled, unnamed).select("user").unique().collect()["user"].drop_nulls().implode()
        later = later.filter(labelled | pl.col("user").is_in(users)).sort("at", maintain_order=True)
        events = pl.concat([events, later.collect()])
    return join(events, rankings.collect().sort("at", maintain_order=True), span, labels)


class Reader:
    """It holds a snapshot: the fewest entries that give what the store held at one moment."""

    def __init__(self, files: JournalFiles) -> None:
        self._files, self._moment, self._contents = files, 0, NOTHING

    def facts(self, span: Span, labels: Labels = ()) -> tuple[JournalFacts, Counter[str]]:
        """And what became of the period's events. No reset may lie inside the period."""
        files = self._files
        reset = max((at for at in files.state.resets if at <= span.start), default=0)
        self.move_to(max(earliest_needed(span.carried_from, span.window), reset, files.state.start))
        recent = self._entries(self._moment, span.end + span.window)
        joined = join_files(files, recent.filter(kind="event"), self._moment, span, labels)
        frame = pl.concat([self._contents, recent.filter(pl.col("at") < span.end)])
        return JournalFacts(frame, files.state.counted, joined), joined.outcomes

    def move_to(self, moment: int) -> None:
        files = self._files
        if moment < self._moment:
            self._moment, self._contents = 0, NOTHING
        if (saved := max((at for at in files.snapshots() if at <= moment), default=0)) > self._moment:
            self._moment, self._contents = saved, pl.read_parquet(files.snapshot(saved), glob=False)
        if (reset := max((at for at in files.state.resets if at <= moment), default=0)) > self._moment:
            self._moment, self._contents = reset, NOTHING
        for start, end in files.hours(self._moment, moment):
            if len(new := self._entries(start, end)):
                self._contents = _fold(pl.concat([self._contents, new]), files.state.counted, end)
        self._moment = moment

    def save(self) -> None:
        if self._moment and self._moment not in self._files.snapshots():
            write(self._files.snapshot(self._moment), self._contents)

    def _entries(self, start: int, end: int) -> pl.DataFrame:
        return self._files.scan(start, end).filter(_NO_RANKING).collect().sort("at", maintain_order=True)


def expire(files: JournalFiles, before: int, *needed: int) -> None:
    """Fold the entries from before a moment into the oldest snapshot, a day's at a time, and remove what is spare."""
    state, start = files.state, before // DAY * DAY
    if start > state.start and any(files.hours(state.start, start)):
        reader = Reader(files)
        reader.move_to(start)
        reader.save()
        state.start, state.resets = start, [at for at in state.resets if at > start]
        files.commit()
    files.remove_old(needed)


def vector_size(files: JournalFiles, field: Field) -> int:
    """The commonest length among the field's latest values, or 0."""
    named = pl.col("data").str.contains(msgspec.json.encode(field.name).decode(), literal=True)
    for path in reversed(files.paths()):
        values = []
        for kind, data in (
            pl.scan_parquet(path, glob=False).filter(named).select("kind", "data").tail(100).collect().rows()
        ):
            if kind == "ranking":
                inline = read_inline(data)
                values += [record.get(field.name) for record in (inline.user, *inline.candidates.values())]
            elif kind in ("user", "item"):
                values.append(msgspec.json.decode(data).get(field.name))
        sizes = np.isfinite(parse(field, values, strict=False)).sum(axis=1)
        if sizes.any():
            return int(np.bincount(sizes[sizes > 0]).argmax())
    return 0


def _fold(frame: pl.DataFrame, counted: dict[str, int], now: int) -> pl.DataFrame:
    records = frame.filter(pl.col("kind").is_in(["user", "item"]))
    records = records.filter(pl.struct("user", item=pl.col("items").list.first()).is_last_distinct()).drop_nulls("data")
    clicks = history_entries(frame).filter(pl.max("arrival").over("user") > now - HISTORY_LIFE)
    if len(clicks) and clicks["user"].unique_counts().max() > MAX_HISTORY:  # type: ignore[operator]
        place = pl.int_range(pl.len()).reverse().over("user", "type", order_by=["time", pl.col("item") + ITEM_END])
        clicks = clicks.filter(place < MAX_HISTORY)
    histories = clicks.with_columns(pl.col("type").replace(CLICK, None)).select(
        "type", "user", "data", kind=pl.lit("history"), at="arrival", timestamp="time", items=pl.concat_list("item")
    )
    facts = JournalFacts(frame, counted)
    ids, changed, states = BatchCounters(facts, facts.ids(), tuple(counted)).totals()
    counts = pl.DataFrame({"id": ids, "state": states, "at": changed})
    counts = counts.filter(pl.col("at") > now - counters.LIFE)
    counts = counts.select(
        "at", pl.col("state").arr.to_list(), kind=pl.lit("counts"), request=pl.col("id").cast(pl.String)
    )
    return pl.concat([records, entries(histories), entries(counts)])
