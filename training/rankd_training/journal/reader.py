"""Going through the journal's files in order, at a cost for each period that does not grow with those before it."""

from collections import Counter

import msgspec
import numpy as np
import polars as pl

from rankd.clock import DAY, HOUR
from rankd.features.parsing import parse
from rankd.features.schema import Field
from rankd_training.config import Config
from rankd_training.journal.facts import JournalFacts, read_inline
from rankd_training.journal.files import NOTHING, JournalFiles, read, write
from rankd_training.journal.fold import fold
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

    def __init__(self, files: JournalFiles, config: Config | None = None) -> None:
        self._files, self._config, self._moment, self._contents = files, config, 0, NOTHING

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
            self._moment, self._contents = saved, read(files.snapshot(saved)).collect()
        if (reset := max((at for at in files.state.resets if at <= moment), default=0)) > self._moment:
            self._moment, self._contents = reset, NOTHING
        for start, end in files.hours(self._moment, moment):
            if len(new := self._entries(start, end)):
                self._contents = fold(pl.concat([self._contents, new]), files.state.counted, end)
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
        for kind, data in read(path).filter(named).select("kind", "data").tail(100).collect().rows():
            if kind == "ranking":
                inline = read_inline(data)
                values += [record.get(field.name) for record in (inline.user, *inline.candidates.values())]
            elif kind in ("user", "item"):
                values.append(msgspec.json.decode(data).get(field.name))
        sizes = np.isfinite(parse(field, values, strict=False)).sum(axis=1)
        if sizes.any():
            return int(np.bincount(sizes[sizes > 0]).argmax())
    return 0
