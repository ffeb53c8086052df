"""The journal's files as the periods that one model learns."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankd.bundles.manifest import Manifest
from rankd.features.schema import Field, Schema
from rankd_training.config import Config
from rankd_training.online.checkpoint import JournalPosition
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import CARRIED, NEW, AuxiliaryLabel, PeriodSpan
from rankd_training.online.journal.reader import JournalReader, vector_size
from rankd_training.online.journal.source import JournalSource
from rankd_training.online.loop import OnlineLoop, Period
from rankd_training.online.two_stages import LateLabels
from rankd_training.samples.dataset import Samples, build_samples


class AttributedPeriod(NamedTuple):
    """A period's rows, with what is needed to build them again for a model of another schema."""

    period: Period
    facts: JournalSource
    schema: Schema
    negatives: int
    outcomes: Counter[str]

    @property
    def rows(self) -> int:
        return int(self.period.samples.sizes[self.period.new].sum())

    def samples_for(self, schema: Schema) -> Samples:
        return build_samples(self.facts, schema, self.negatives)


class JournalPeriods:
    def __init__(self, config: Config, files: JournalFiles, every: int, limit: int) -> None:
        """They are `every` long, and hold what was shown before `limit`."""
        self._config, self._files, self._every, self._limit = config, files, every, limit
        self._reader = JournalReader(files, config)
        self._late_readers = {window: JournalReader(files, config) for window in config.late_windows()}
        regression = {head.name: head.regression for head in config.heads}
        self._labels = [AuxiliaryLabel(name, window, regression[name]) for name, window in config.windows.items()]

    def after(self, place: JournalPosition, left_out: Collection[tuple[int, int]] = ()) -> PeriodSpan | None:
        """Periods end a label window before each multiple of `every`. A stretch without events joins the next one."""
        state, window, every, limit = self._files.state, self._config.data.label_window, self._every, self._limit
        start = max(place.until, state.start)
        while (first := self._files.first_event(start, limit)) is not None:
            if not (ends := [end for begin, end in left_out if begin <= first < end]):
                break
            start = max(ends)
        else:
            return None
        start = max([start, *(at for at in state.resets if at <= first)])
        end = ((first + window) // every + 1) * every - window
        end += every * (0 < end - start < every // 4)  # a sliver makes no period of its own
        stops = [*state.resets, *(begin for begin, until in left_out if begin < until)]
        end = min([limit if limit - end < every // 4 else end, *(at for at in stops if at > first)])
        if not place.until:
            start = first
        return PeriodSpan(place.carried_from if start == place.until else start, start, end, window)

    def attribute(self, span: PeriodSpan, loop: OnlineLoop, live: Manifest | None) -> AttributedPeriod:
        span = span._replace(gate_from=loop.standing.gate_from)
        closed = [label for label in self._labels if label.window <= span.window]
        facts, outcomes = self._reader.read_period(span, closed, drawn := loop.standing.drawn if loop.trainer else None)
        schema, negatives = loop.trainer.schema if loop.trainer else loop.schema, self._config.negatives.count
        samples = build_samples(facts, schema, negatives)
        late = [part for window in self._late_readers for part in self._late(span, window, schema, outcomes, drawn)]
        parts, unseen_from = samples.parts, None
        if loop.standing.refit and live and span.start < live.knows_until and not self.is_behind(span, live):
            unseen_from = live.gate_from or (live.knows_until, "")
        period = Period(samples, np.flatnonzero(parts == NEW), np.flatnonzero(parts == CARRIED), late, unseen_from)
        return AttributedPeriod(period, facts, schema, negatives, outcomes)

    def is_behind(self, span: PeriodSpan, live: Manifest) -> bool:
        """Whether the live model has learned events from after this period."""
        dated_right = live.knows_until <= self._files.state.complete
        return dated_right and self.bridge(span.end, live)

    def bridge(self, until: int, live: Manifest) -> bool:
        """Whether the journal has events that the live model has learned and a fit ending at this moment has not."""
        return self._files.first_event(until, live.knows_until) is not None

    def sized(self, field: Field) -> Field:
        """A vector with the length that the journal's values have."""
        if field.type != "vector":
            return field
        if not (size := vector_size(self._files, field)):
            raise self._config.error(f'no value of the vector "{field.name}" has come yet, so its length is unknown.')
        return field.model_copy(update={"size": size})

    def save_snapshots(self) -> None:
        for reader in (self._reader, *self._late_readers.values()):
            reader.save()

    def _late(
        self, span: PeriodSpan, window: int, schema: Schema, outcomes: Counter[str], drawn: bool | None
    ) -> Iterator[LateLabels]:
        """The rows for which this longer window closed while the span's own windows did."""
        labels, state = [label for label in self._labels if label.window == window], self._files.state
        start, end = max(span.start + span.window - window, state.start), span.end + span.window - window
        for first, last in pairwise([start, *(at for at in state.resets if start < at < end), end]):
            if self._files.first_event(first, last) is not None:
                facts, found = self._late_readers[window].read_period(
                    PeriodSpan(first, first, last, span.window), labels, drawn
                )
                names = [label.name for label in labels]
                outcomes.update({key: count for key, count in found.items() if key.rpartition("_")[0] in names})
                samples = build_samples(facts, schema, self._config.negatives.count)
                yield LateLabels(samples, np.flatnonzero(samples.parts == NEW), names)
