"""One model on its way through the journal: each period is learned, judged, and committed exactly once."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankd.bundles.bundle import Bundle
from rankd.features.times import format_time
from rankd.registry.training_status import TrainingStatus, write_training
from rankd_training.online.candidates import BundleCandidates, LiveScores
from rankd_training.online.checkpoint import Checkpoint, JournalPosition
from rankd_training.online.file_fit import fit_files
from rankd_training.online.file_gate import ENOUGH_ROWS
from rankd_training.online.gate import Verdict
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.forgotten import forgotten_ids
from rankd_training.online.journal.join import PeriodSpan
from rankd_training.online.loop import InMemoryCandidates, OnlineLoop
from rankd_training.online.periods import JournalPeriods
from rankd_training.online.project import Project
from rankd_training.samples.schemas import model_schema

Report = dict[str, Any]
_ARCHIVED = 3  # versions whose checkpoint is kept. After a rollback to an older one, the model is fitted again.


class Retrainer:
    """It is used inside `Project.journal()`."""

    def __init__(self, project: Project, name: str, files: JournalFiles, periods: JournalPeriods) -> None:
        self._project, self._name, self._files, self._periods = project, name, files, periods
        self._models, self._checkpoint = project.models, Checkpoint(project.state.folder, project.config, name)
        self._in_memory, self.place = InMemoryCandidates(), self._checkpoint.place()
        self._live_at_start = self._models.preferred(name)[:1]  # a long backlog must not prune the way back

    def follow(self) -> Iterator[Report]:
        """Learn the periods that are waiting, and report on each once it is committed."""
        loop, first = self._resume()
        if first:
            yield first
        reported = bool(first)
        while span := self.next_span():
            yield self._learn(loop, span)
            reported = True
            if self._unseen_rollbacks():
                loop, _ = self._resume()
        self._periods.save_snapshots()
        if not reported:
            yield self.report(Verdict("empty", "no event is waiting whose label window has closed"))

    def next_span(self) -> PeriodSpan | None:
        return self._periods.after(self.place, self._models.withdrawn(self._name).values())

    def start_at(self, until: int) -> None:
        """For a model that descends from no published version."""
        seen = {"withdrawn": list(self._models.withdrawn(self._name)), "rewinds": len(self._files.state.rewinds)}
        self.place = self.place.model_copy(update={"until": until, "carried_from": until, "draft": None} | seen)

    def publish(self, loop: OnlineLoop, place: JournalPosition, draft: Path) -> str:
        """The checkpoint names the draft first, so that a run which is killed in between is finished by the next."""
        self._project.confirm_lease()
        self._save(loop, place.model_copy(update={"draft": draft.name}))
        return self._release(draft)

    def report(self, verdict: Verdict, **more: Any) -> Report:
        place, gaps = self.place, self._files.state.gaps
        counts = dict(place.periods), dict(place.events)
        status = TrainingStatus(*verdict, self._project.clock(), place.until or None, *counts, gaps, place.calibration)
        write_training(self._models, self._name, status)
        blank: Report = {"version": None, "start": None, "end": None, "rows": 0, "events": {}}
        return {"model": self._name, **verdict._asdict(), **blank, **more}

    def _save(self, loop: OnlineLoop, place: JournalPosition) -> None:
        self._checkpoint.save(loop, place)
        self.place = place

    def _release(self, draft: Path) -> str:
        models, name = self._models, self._name
        version, sound = models.publish(draft), models.not_withdrawn(name)
        self._checkpoint.archive(version, [*sound[-_ARCHIVED:], *models.preferred(name)[:1]], models.versions(name))
        models.prune(name, self._project.config.retrain.keep_versions, self._live_at_start)
        return version

    def _resume(self) -> tuple[OnlineLoop, Report | None]:
        """The model to go on from. The report is on a fit to the files, if one had to be judged."""
        loop, self.place = self._checkpoint.load()
        if loop and (unseen := self._unseen_rollbacks()):
            loop = self._go_back(unseen)
        elif self.place.draft and (draft := self._models.root / self._name / self.place.draft).is_dir():
            self._release(draft)
        if loop and (newest := self._newest_if_unrelated(loop)):
            loop = self._go_on_from(newest)
        if loop is None:
            return self._refit()
        rewinds = self._files.state.rewinds
        self.place.until = min([self.place.until, *rewinds[self.place.rewinds :]])
        self.place.carried_from, self.place.rewinds = min(self.place.carried_from, self.place.until), len(rewinds)
        return loop, None

    def _unseen_rollbacks(self) -> list[str]:
        self._models.refresh()
        return [version for version in self._models.withdrawn(self._name) if version not in self.place.withdrawn]

    def _go_back(self, bad: list[str]) -> OnlineLoop | None:
        """The checkpoint of the last version before the bad ones, if it is still kept."""
        models, name = self._models, self._name
        versions = models.versions(name)
        first_bad = min((versions.index(version) for version in bad if version in versions), default=len(versions))
        models.withdraw(name, versions[first_bad:])  # also what was published from them while the rollback was made
        good = models.not_withdrawn(name)
        self._project.progress.say(f"{name}: {', '.join(bad)} was rolled back; learning goes on from before it.")
        return self._go_on_from(good[-1]) if good else None

    def _newest_if_unrelated(self, loop: OnlineLoop) -> str | None:
        """The checkpoint may be of a `train` that published elsewhere, and so has never met this store's gate."""
        for version in self._models.not_withdrawn(self._name)[-1:]:
            manifest = self._models.manifest(self._name, version)
            if manifest and manifest.file_fit != loop.standing.file_fit and not loop.standing.refit:
                return version
        return None

    def _go_on_from(self, version: str) -> OnlineLoop | None:
        loop, place = self._checkpoint.load(version)
        if loop:
            self.start_at(place.until)
            own = {"carried_from": place.carried_from, "rewinds": place.rewinds}
            self._save(loop, self.place.model_copy(update=own))
        return loop

    def _refit(self) -> tuple[OnlineLoop, Report | None]:
        """From the files, if there are any. That fit is published as it is only if it has no period to catch up on."""
        project, name, live = self._project, self._name, self._models.open_live(self._name)
        config = project.config
        if not config.data.events:
            self.start_at(0)
            fields = list(map(self._periods.sized, config.fields))
            loop = OnlineLoop(model_schema(config, name, fields=fields), config.models[name])
            loop.standing.refit = live is not None
            return loop, None
        project.progress.say(f"{name}: no checkpoint fits the config, so it starts from the files.")
        fitted = fit_files(config, name, project.progress, project.clock, live, sized=self._periods.sized)
        fitted.forget(forgotten_ids(self._files))
        loop, verdict = fitted.loop, fitted.verdict
        self.start_at(fitted.until)
        if live and not self._periods.bridge(fitted.until, live.manifest):
            verdict = fitted.verdict_as_it_is(live.manifest)
        if verdict.outcome == "published" and not (live and self.next_span()):
            with self._models.draft(name) as draft:
                fitted.export(draft, project.clock())
                return loop, self.report(verdict, version=self.publish(loop, self.place, draft))
        loop.standing.doubt = verdict.reason if verdict.outcome == "rejected" else None
        self._save(loop, self.place)
        return loop, self.report(verdict) if loop.standing.doubt else None

    def _learn(self, loop: OnlineLoop, span: PeriodSpan) -> Report:
        project, version, live = self._project, None, self._models.open_live(self._name)
        with project.progress.bar("Joining"):
            found = self._periods.attribute(span, loop, live.manifest if live else None)
        with self._models.draft(self._name) as draft, project.progress.bar("Learning", found.rows) as advance:
            if reason := self._behind(span, loop, found.rows, live):
                if (verdict := loop.step(found.period, self._in_memory, advance)).outcome == "published":
                    self._in_memory.accept()
                    verdict = Verdict("caught_up", reason)
            else:
                facts = {"created_at": project.clock(), "learned_until": span.end}
                release = BundleCandidates(LiveScores(live, found.samples_for, found.schema), loop, draft, facts)
                verdict = loop.step(found.period, release, advance)
            place = self.place.model_copy(
                update={"until": span.end, "carried_from": span.start, "draft": None}, deep=True
            )
            place.periods[verdict.outcome] += 1
            place.events.update(found.outcomes)
            place.calibration = loop.live_calibration or place.calibration
            if verdict.outcome == "published":
                loop.standing.refit, loop.standing.doubt = False, None
                version = self.publish(loop, place, draft)
            else:
                self._save(loop, place)
        times = {"start": format_time(span.start), "end": format_time(span.end)}
        return self.report(verdict, version=version, rows=found.rows, events=dict(found.outcomes), **times)

    def _behind(self, span: PeriodSpan, loop: OnlineLoop, new_rows: int, live: Bundle | None) -> str | None:
        """Why a refit is no candidate yet. The gate cannot tell on a quiet period, and would let it through."""
        if live:
            if self._periods.is_behind(span, live.manifest):
                return "the live model is newer"
            if (rows := loop.standing.rows + new_rows) < min(live.manifest.learned_rows // 2, ENOUGH_ROWS):
                return f"it has learned {rows:,} rows, and the live model {live.manifest.learned_rows:,}"
        return None
