"""Going through the journal's files in order, at a cost for each period that does not grow with those before it."""

from collections import Counter

import msgspec
import numpy as np
import polars as pl

from rankd.clock import DAY, HOUR
from rankd.features.parsing import parse
from rankd.features.schema import CLICK, Field
from rankd.store.event_types import IDENTIFY, IMPRESSION, EventTypes
from rankd_training.config import Config
from rankd_training.online.journal.files import NOTHING, JournalFiles, read, write
from rankd_training.online.journal.fold import fold
from rankd_training.online.journal.join import JoinedEvents, Labels, PeriodSpan, Sending, join
from rankd_training.online.journal.source import JournalSource, read_inline
from rankd_training.samples.attribution import role

LATENESS = DAY  # an event that is dated inside its window may arrive this long after the window closed
_NO_RANKING = pl.col("kind") != "ranking"


def earliest_needed(span_start: int, window: int) -> int:
    """A ranking may come this long before its impression."""
    return span_start - max(HOUR, window)


def join_files(
    files: JournalFiles,
    events: pl.DataFrame,
    start: int,
    span: PeriodSpan,
    config: Config | None,
    labels: Labels = (),
    sending: Sending = "unknown",
) -> JoinedEvents:
    """`events` are all from `start` until the span's window closes. Their rankings and later labels are looked up."""
    end, unnamed = span.end + span.window, pl.col("request").is_null()
    requests, users = (
        keys.drop_nulls().unique().implode() for keys in (events["request"], events.filter(unnamed)["user"])
    )
    rankings = files.scan(start, end).select("kind", "at", "user", "request", "timestamp", "data")
    rankings = rankings.filter(~_NO_RANKING, pl.col("request").is_in(requests) | pl.col("user").is_in(users))
    types = config.event_types() if config else EventTypes()
    events = pl.concat([events, _later_events(files, span, labels, types)], how="diagonal")
    joined = join(
        _as_configured(events, types), rankings.collect().sort("at", maintain_order=True), span, labels, sending
    )
    if config and config.heads[0].regression and not joined.only_clicks:  # as in files
        return joined._replace(rows=joined.rows.with_columns(label=(pl.col("amount") > 0).cast(pl.Int8)))
    return joined


def _later_events(files: JournalFiles, span: PeriodSpan, labels: Labels, types: EventTypes) -> pl.DataFrame:
    """Those that came after the main window closed, and may still label a row: by their window or their timestamp."""
    end = span.end + span.window
    last = max([end, *(span.end + label.window for label in labels)])
    names = [label.name for label in labels]
    names += [type for type, name in types.labels.items() if name in names]
    sent = pl.min_horizontal("timestamp", "at")
    later = files.scan(end, last + LATENESS).drop("scores").filter(pl.col("kind") == "event", sent < last)
    labelling = pl.col("type").is_in(names) | (pl.col("type").is_in([CLICK, types.click]) & (sent < end))
    if not len(found := later.filter(labelling).collect()):
        return found
    # An event may belong to its user's later impression of the item, and must then leave the span's rows alone.
    theirs = pl.col("user").is_in(found["user"].drop_nulls().unique().implode())
    shown = later.filter(theirs, pl.col("type").is_in([IMPRESSION, IDENTIFY, types.impression]))
    return pl.concat([shown.collect(), found]).sort("at", maintain_order=True)


def _as_configured(events: pl.DataFrame, types: EventTypes) -> pl.DataFrame:
    """Files that were written before the config had its names hold the types as they were sent."""
    own, at = events.filter(pl.col("type").is_in(list(types.own))), pl.col("at")
    if not len(own):
        return events.with_columns(type=role(types))
    seen = types.having_seen(set(own["type"].unique()))
    as_sent = at <= own["at"].max()
    if types.impression != IMPRESSION:  # they go on until an impression is stored under its role
        as_sent = (at < at.filter(~as_sent, pl.col("type") == IMPRESSION).min()).fill_null(True)
    return events.with_columns(type=pl.when(as_sent).then(role(seen)).otherwise(role(types)))


def _sending(config: Config | None, drawn: bool | None) -> Sending:
    if config and (config.data.clicks_only or config.data.label):
        return "clicks" if config.data.clicks_only else "impressions"
    return "unknown" if drawn is None else "clicks so far" if drawn else "impressions"


class JournalReader:
    """It holds a snapshot: the fewest entries that give what the store held at one moment."""

    def __init__(self, files: JournalFiles, config: Config | None = None) -> None:
        self._files, self._config, self._moment, self._contents = files, config, 0, NOTHING

    def facts(
        self, span: PeriodSpan, labels: Labels = (), drawn: bool | None = None
    ) -> tuple[JournalSource, Counter[str]]:
        """And what became of the period's events. No reset may lie inside the period.

        `drawn` says whether the model has so far learned from drawn negatives; None if it has learned nothing.
        """
        files = self._files
        reset = max((at for at in files.state.resets if at <= span.start), default=0)
        self.move_to(max(earliest_needed(span.carried_from, span.window), reset, files.state.start))
        recent = self._entries(self._moment, span.end + span.window)
        joined = join_files(
            files, recent.filter(kind="event"), self._moment, span, self._config, labels, _sending(self._config, drawn)
        )
        frame = pl.concat([self._contents, recent.filter(pl.col("at") < span.end)])
        return JournalSource(frame, files.state.counted, joined), joined.outcomes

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
        entries = self._files.scan(start, end).with_columns(scores=pl.lit(None, pl.String))  # only rankings have any
        return entries.filter(_NO_RANKING).collect().sort("at", maintain_order=True)


def expire(files: JournalFiles, before: int, *needed: int) -> None:
    """Fold the entries from before a moment into the oldest snapshot, a day's at a time, and remove what is spare."""
    state, start = files.state, before // DAY * DAY
    if start > state.start and any(files.hours(state.start, start)):
        reader = JournalReader(files)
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
