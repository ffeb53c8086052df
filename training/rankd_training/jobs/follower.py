"""One model on its way through the journal: each period is learned, judged, and committed exactly once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from rankd.bundles.manifest import BrokenBundle, read_manifest
from rankd.bundles.training import Training, write_training
from rankd.bundles.versions import ModelsStore
from rankd.clock import HOUR, Clock
from rankd.errors import RankdError
from rankd.features.schema import Field, Schema
from rankd.features.times import format_time
from rankd_training.config import Config
from rankd_training.data.samples import Samples, build_samples
from rankd_training.data.schemas import model_schema
from rankd_training.export.candidates import AsBundles
from rankd_training.fit.checkpoint import Checkpoint, Place
from rankd_training.fit.gate import Verdict
from rankd_training.fit.loop import InMemory, Loop, Period
from rankd_training.fit.two_stages import Late
from rankd_training.jobs.train import fit_files
from rankd_training.journal.files import JournalFiles
from rankd_training.journal.join import CARRIED, NEW, Label, Span
from rankd_training.journal.reader import Reader, vector_size
from rankd_training.progress import Progress

Report = dict[str, Any]
_ENOUGH_ROWS = 50_000  # for a refit to be a candidate, however many the live model has learned


class Follower:
    """The checkpoint's lock must be held."""

    def __init__(
        self,
        config: Config,
        name: str,
        checkpoint: Checkpoint,
        files: JournalFiles,
        models: ModelsStore,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._config, self._name, self._checkpoint, self._files = config, name, checkpoint, files
        self._models, self._clock, self._progress = models, clock, progress
        self._reader, self._in_memory, self.place = Reader(files, config), InMemory(), Place()
        self._late_readers = {window: Reader(files, config) for window in config.late_windows()}
        regression = {head.name: head.regression for head in config.heads}
        self._labels = [Label(name, window, regression[name]) for name, window in config.windows.items()]

    def follow(self, every: int, limit: int) -> Iterator[Report]:
        """Learn what was shown before `limit`, and report on each period once it is committed."""
        loop, self.place = self._checkpoint.load()
        if self.place.draft and (draft := self._models.root / self._name / self.place.draft).is_dir():
            self._models.publish(draft)
        if self.place.until > self._clock() + HOUR:
            raise RankdError(f"The clock is behind: the checkpoint has learned until {format_time(self.place.until)}.")
        reported = False
        if loop is None:
            loop, version = self._start_again(limit)
            if reported := version is not None:
                yield self.report(Verdict("published", "it was fitted to the files"), version=version)
        while span := self._next_span(every, limit):
            yield self._learn(loop, span)
            reported = True
        for reader in (self._reader, *self._late_readers.values()):
            reader.save()
        if not reported:
            yield self.report(Verdict("empty", "no event is waiting whose label window has closed"))

    def report(self, verdict: Verdict, **more: Any) -> Report:
        place = self.place
        status = Training(
            *verdict,
            self._clock(),
            place.until or None,
            dict(place.periods),
            dict(place.events),
            self._files.state.gaps,
            place.calibration,
        )
        write_training(self._models, self._name, status)
        blank: Report = {"version": None, "start": None, "end": None, "rows": 0, "events": {}}
        return {"model": self._name, **verdict._asdict(), **blank, **more}

    def _start_again(self, limit: int) -> tuple[Loop, str | None]:
        """From the files, if there are any. That fit is published as it is only if no period could judge it."""
        config, name = self._config, self._name
        self.place = self.place.model_copy(update={"until": 0, "carried_from": 0, "draft": None})
        if not config.data.events:
            schema = model_schema(config, name, fields=[self._sized(field) for field in config.fields])
            return Loop(schema, config.models[name]), None
        self._progress.say(f"{name}: no checkpoint fits the config, so it starts from the files.")
        fitted = fit_files(config, name, self._progress, self._clock, sized=self._sized)
        self.place.until = self.place.carried_from = fitted.until
        if self._models.live(name) and self._files.first_event(fitted.until, limit) is not None:
            self._checkpoint.save(fitted.loop, self.place)
            return fitted.loop, None
        return fitted.loop, fitted.publish(self._models, name, self._checkpoint, self.place)[0]

    def _sized(self, field: Field) -> Field:
        if field.type != "vector":
            return field
        if not (size := vector_size(self._files, field)):
            raise self._config.error(f'no value of the vector "{field.name}" has come yet, so its length is unknown.')
        return field.model_copy(update={"size": size})

    def _next_span(self, every: int, limit: int) -> Span | None:
        """Periods end a label window before each multiple of `every`. A stretch without events joins the next one."""
        state, place, window = self._files.state, self.place, self._config.data.label_window
        if (first := self._files.first_event(start := max(place.until, state.start), limit)) is None:
            return None
        start = max([start, *(at for at in state.resets if at <= first)])
        end = ((first + window) // every + 1) * every - window
        end += every * (0 < end - start < every // 4)  # a sliver makes no period of its own
        end = min([limit if limit - end < every // 4 else end, *(at for at in state.resets if at > first)])
        if not place.until:
            start = first
        return Span(place.carried_from if start == place.until else start, start, end, window)

    def _learn(self, loop: Loop, span: Span) -> Report:
        with self._progress.bar("Joining"):
            facts, outcomes = self._reader.facts(span, [label for label in self._labels if label.window <= span.window])

            def samples_for(schema: Schema) -> Samples:
                return build_samples(facts, schema, self._config.negatives.count)

            samples = samples_for(schema := loop.trainer.schema if loop.trainer else loop.schema)
            late = [part for window in self._late_readers for part in self._late(span, window, schema, outcomes)]
        parts = samples.parts
        period = Period(samples, np.flatnonzero(parts == NEW), np.flatnonzero(parts == CARRIED), late)
        rows, version = int(samples.sizes[period.new].sum()), None
        with self._models.draft(self._name) as draft, self._progress.bar("Learning", rows) as advance:
            if reason := self._behind(span, loop.standing.rows + rows):
                verdict = loop.step(period, self._in_memory, advance)
                if verdict.outcome == "published":
                    self._in_memory.accept()
                    verdict = Verdict("caught_up", reason)
            else:
                about = {
                    "created_at": self._clock(),
                    "learned_until": span.end,
                    "learned_rows": loop.standing.rows + rows,
                }
                verdict = loop.step(
                    period, AsBundles(self._models.open_live(self._name), draft, about, samples_for, schema), advance
                )
            place = self.place.model_copy(update={"until": span.end, "carried_from": span.start}, deep=True)
            place.periods[verdict.outcome] += 1
            place.events.update(outcomes)
            place.calibration = loop.live_calibration or place.calibration
            place.draft = draft.name if verdict.outcome == "published" else None
            self._checkpoint.save(loop, place)
            self.place = place
            if place.draft:
                version = self._models.publish(draft)
                self._models.prune(self._name, self._config.retrain.keep_versions)
        times = {"start": format_time(span.start), "end": format_time(span.end)}
        return self.report(verdict, version=version, rows=rows, events=dict(outcomes), **times)

    def _late(self, span: Span, window: int, schema: Schema, outcomes: Counter[str]) -> Iterator[Late]:
        """The rows for which this longer window closed while the span's own windows did."""
        labels, state = [label for label in self._labels if label.window == window], self._files.state
        start, end = max(span.start + span.window - window, state.start), span.end + span.window - window
        for first, last in pairwise([start, *(at for at in state.resets if start < at < end), end]):
            if self._files.first_event(first, last) is not None:
                facts, found = self._late_readers[window].facts(Span(first, first, last, span.window), labels)
                names = [label.name for label in labels]
                outcomes.update({key: count for key, count in found.items() if key.rpartition("_")[0] in names})
                samples = build_samples(facts, schema, self._config.negatives.count)
                yield Late(samples, np.flatnonzero(samples.parts == NEW), names)

    def _behind(self, span: Span, rows: int) -> str | None:
        """Why a refit is no candidate yet. The gate cannot tell on a quiet period, and would let it through."""
        for version in self._models.versions(self._name)[-1:]:
            with suppress(BrokenBundle):
                newest = read_manifest(self._models.path(self._name, version))
                if self._files.first_event(span.end, newest.learned_until or 0) is not None:
                    return "the live model is newer"
                if rows < min(newest.learned_rows // 2, _ENOUGH_ROWS):
                    return f"it has learned {rows:,} rows, and the live model {newest.learned_rows:,}"
        return None
