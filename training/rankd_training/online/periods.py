"""The loop's attribute step: cutting the journal's files into periods, and building each one's labelled samples.

The rules by which a click labels an impression are in `samples/attribution.py`, and `journal/join.py` applies them.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import Manifest
from rankd.features.schema import Field, Schema
from rankd_training.config import Config
from rankd_training.online.candidates import LiveScorer
from rankd_training.online.checkpoint import JournalPosition
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import CARRIED, NEW, AuxiliaryLabel, PeriodSpan
from rankd_training.online.journal.reader import JournalReader, vector_size
from rankd_training.online.journal.source import JournalSource
from rankd_training.online.loop import OnlineLoop, Period
from rankd_training.online.two_stages import LateLabels
from rankd_training.samples.dataset import build_samples


class AttributedPeriod(NamedTuple):
    """A period's labelled samples, with what is needed to build them again for a model of another schema."""

    span: PeriodSpan
    period: Period
    source: JournalSource
    schema: Schema
    negatives: int  # how many to sample for each click, where only clicks are logged
    outcomes: Counter[str]  # how many events were joined, late, unmatched and so on

    @property
    def rows(self) -> int:
        """How many rows were shown in the period."""
        return int(self.period.samples.sizes[self.period.new].sum())

    def scorer_for(self, live: Bundle | None) -> LiveScorer:
        """Return a function that scores this period's rows with the live bundle."""
        return LiveScorer(live, lambda schema: build_samples(self.source, schema, self.negatives), self.schema)


class JournalPeriods:
    """The journal's files as the sequence of periods that one model learns."""

    def __init__(self, config: Config, files: JournalFiles, every: int, labelled_until: int) -> None:
        """Periods are `every` milliseconds long, and hold the impressions from before `labelled_until`."""
        self._config = config
        self._files = files
        self._every = every
        self._labelled_until = labelled_until
        self._reader = JournalReader(files, config)
        # A label with a longer window reads an earlier stretch of the journal, so each such window has its own reader.
        self._late_readers = {window: JournalReader(files, config) for window in config.late_windows()}
        regression = {head.name: head.regression for head in config.heads}
        self._labels = [AuxiliaryLabel(name, window, regression[name]) for name, window in config.windows.items()]

    def next_span(self, position: JournalPosition, left_out: Collection[tuple[int, int]]) -> PeriodSpan | None:
        """Return the period that follows `position`, or None if no event is waiting.

        Periods end one label window before each multiple of `every`, and a stretch without events joins the next
        period. None overlaps a `left_out` stretch, which made a version that was rolled back, or crosses a moment at
        which the store was emptied.
        """
        state, window = self._files.state, self._config.data.label_window
        every, limit = self._every, self._labelled_until
        start = max(position.until, state.start)
        while True:
            first_event = self._files.first_event(start, limit)
            if first_event is None:
                return None
            skip_to = [end for begin, end in left_out if begin <= first_event < end]
            if not skip_to:
                break
            start = max(skip_to)
        start = max([start, *(at for at in state.resets if at <= first_event)])

        end = ((first_event + window) // every + 1) * every - window
        sliver = every // 4  # a stretch shorter than this joins its neighbour
        if 0 < end - start < sliver:
            end += every
        if limit - end < sliver:
            end = limit
        stops = [*state.resets, *(begin for begin, until in left_out if begin < until)]
        end = min([end, *(at for at in stops if at > first_event)])

        if not position.until:
            start = first_event
        carried_from = position.carried_from if start == position.until else start
        return PeriodSpan(carried_from, start, end, window)

    def attribute(self, span: PeriodSpan, loop: OnlineLoop, live: Manifest | None) -> AttributedPeriod:
        """Label the span's impressions, and build their samples with each feature as it was at the request."""
        span = span._replace(gate_from=loop.state.gate_from)
        schema = loop.trainer.schema if loop.trainer else loop.schema
        drawn = loop.state.drawn if loop.trainer else None
        negatives = self._config.negatives.count
        closed_labels = [label for label in self._labels if label.window <= span.window]
        source, outcomes = self._reader.read_period(span, closed_labels, drawn)
        samples = build_samples(source, schema, negatives)
        late: list[LateLabels] = []
        for window in self._late_readers:
            late += self._late_labels(span, window, schema, outcomes, drawn)

        # A refit draws level with the live model in this period, so the gate may use only rows that both have not seen.
        unseen_from = None
        if loop.state.refit and live and span.start < live.knows_until and not self.is_behind(span, live):
            unseen_from = live.gate_from or (live.knows_until, "")
        parts = samples.parts
        period = Period(samples, np.flatnonzero(parts == NEW), np.flatnonzero(parts == CARRIED), late, unseen_from)
        return AttributedPeriod(span, period, source, schema, negatives, outcomes)

    def is_behind(self, span: PeriodSpan, live: Manifest) -> bool:
        """Whether the live model has learned events from after this period."""
        dated_right = live.knows_until <= self._files.state.complete  # a clock that was ahead dates it in the future
        return dated_right and self.can_catch_up(span.end, live)

    def can_catch_up(self, until: int, live: Manifest) -> bool:
        """Whether the journal has events from after `until` that the live model has learned."""
        return self._files.first_event(until, live.knows_until) is not None

    def with_vector_size(self, field: Field) -> Field:
        """Give a vector field the length that its values have in the journal. Any other field is returned as it is."""
        if field.type != "vector":
            return field
        size = vector_size(self._files, field)
        if not size:
            raise self._config.error(f'no value of the vector "{field.name}" has come yet, so its length is unknown.')
        return field.model_copy(update={"size": size})

    def save_snapshots(self) -> None:
        """Save where each reader is, so that the next run need not read the journal from its start."""
        for reader in (self._reader, *self._late_readers.values()):
            reader.save()

    def _late_labels(
        self, span: PeriodSpan, window: int, schema: Schema, outcomes: Counter[str], drawn: bool | None
    ) -> Iterator[LateLabels]:
        """Yield the earlier rows whose longer `window` closed during this span, and add their events to `outcomes`."""
        state = self._files.state
        labels = [label for label in self._labels if label.window == window]
        names = [label.name for label in labels]
        lag = window - span.window
        start, end = max(span.start - lag, state.start), span.end - lag
        for part_start, part_end in pairwise([start, *(at for at in state.resets if start < at < end), end]):
            if self._files.first_event(part_start, part_end) is not None:
                part = PeriodSpan(part_start, part_start, part_end, span.window)
                source, counts = self._late_readers[window].read_period(part, labels, drawn)
                outcomes.update({key: count for key, count in counts.items() if key.rpartition("_")[0] in names})
                samples = build_samples(source, schema, self._config.negatives.count)
                yield LateLabels(samples, np.flatnonzero(samples.parts == NEW), names)
