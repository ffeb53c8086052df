"""The hourly loop, from top to bottom.

    step            what it does                                              details
    1. drain        moves new entries from the store to the journal's files   journal/drain.py
    2. attribute    joins a period's clicks to its impressions                periods.py, journal/join.py
    3. fit          learns the period's rows, and holds out the latest        loop.py, two_stages.py
    4. gate         accepts or refuses the candidate on the held-out rows     gate.py
    5. publish      makes an accepted candidate the newest version            publisher.py
    6. checkpoint   saves the model together with its journal position        publisher.py, checkpoint.py

`run_once` drains, and `Retrainer._learn_period` takes one model through the other steps for one period. The model and
its position are saved in one atomic write, so each period is learned exactly once, wherever the process is killed.
`resume.py` decides which model a run starts from.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from polars.exceptions import PolarsError

from rankd.bundles.bundle import Bundle
from rankd.clock import HOUR
from rankd.errors import describe_error
from rankd.features.times import format_time
from rankd.registry.training_status import TrainingStatus, write_training_status
from rankd_training.online.candidates import BundleCandidates, InMemoryCandidates, InMemoryCandidatesAgainstLive
from rankd_training.online.checkpoint import JournalPosition, forget_in_checkpoints
from rankd_training.online.file_fit import FittedModel
from rankd_training.online.gate import Verdict, why_not_a_candidate_yet
from rankd_training.online.journal.click_rates import tally_clicks
from rankd_training.online.journal.compaction import expire
from rankd_training.online.journal.deletions import deleted_feature_ids
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import PeriodSpan
from rankd_training.online.journal.reader import earliest_needed
from rankd_training.online.loop import OnlineLoop, PeriodFit
from rankd_training.online.periods import AttributedPeriod, JournalPeriods
from rankd_training.online.project import Project, naming_damaged_file
from rankd_training.online.publisher import Publisher
from rankd_training.online.resume import resume, unhandled_rollbacks

Report = dict[str, Any]  # what happened to one model in one period, as `rankd retrain --json` prints it


def run_once(project: Project, name: str | None, every: int | None) -> Iterator[Report]:
    """Run the loop for the named model, or for all, and yield a report on each period. The caller holds the lease.

    With `every`, periods are that long and only whole ones are learned. Without it, they are an hour long and the last
    one ends at the newest event whose label window has closed.
    """
    config = project.config
    names = [config.model_name(name)] if name else list(config.models)
    with project.journal() as files:
        # 1. Drain.
        with project.progress.bar("Draining the journal"):
            project.drain(files)
        _forget_deleted_users(project, files)

        # 2 to 6, for each model and each of its waiting periods.
        drained_until = files.state.complete // every * every if every else files.state.complete
        labelled_until = drained_until - config.data.label_window
        needed_from = labelled_until
        for model in names:
            retrainer = Retrainer(project, model, files, every or HOUR, labelled_until)
            try:
                with naming_damaged_file(files):
                    for report in retrainer.run():
                        project.state.push()
                        yield report
            except Exception as error:  # one model's failure must not stop the others
                project.confirm_lease()
                yield retrainer.report(Verdict("failed", describe_error(error)))
            needed_from = min(needed_from, retrainer.publisher.position.carried_from)

        with suppress(PolarsError):  # the models' reports have already named the damaged file
            tally_clicks(project.models, files, labelled_until, config)
        _expire_journal(project, files, labelled_until - (every or HOUR), needed_from)


class Retrainer:
    """Takes one model through the journal's periods. It must be used inside `Project.journal()`."""

    def __init__(self, project: Project, name: str, files: JournalFiles, every: int, labelled_until: int) -> None:
        """Periods are `every` milliseconds long, and hold the impressions from before `labelled_until`."""
        self._project = project
        self._name = name
        self._files = files
        self._periods = JournalPeriods(project.config, files, every, labelled_until)
        self._unpublished = InMemoryCandidates()  # the candidates of a refit that is still catching up
        self.publisher = Publisher(project, name, files)

    def run(self) -> Iterator[Report]:
        """Learn the periods that are waiting, and report on each once its checkpoint is saved."""
        loop, refit_report = self._resume()
        reported = False
        if refit_report:
            yield refit_report
            reported = True
        while span := self._next_span():
            yield self._learn_period(loop, span)
            reported = True
            if unhandled_rollbacks(self._project.models, self.publisher):
                loop, _ = self._resume()
        self._periods.save_snapshots()
        if not reported:
            yield self.report(Verdict("empty", "no event is waiting whose label window has closed"))

    def _learn_period(self, loop: OnlineLoop, span: PeriodSpan) -> Report:
        models, progress = self._project.models, self._project.progress
        live = models.open_live(self._name)

        # 2. Attribute.
        attributed = self._attribute(loop, span, live)

        with models.draft(self._name) as draft, progress.bar("Learning", attributed.rows) as advance:
            # 3. Fit.
            fit = loop.fit(attributed.period, advance)

            # 4. Gate.
            verdict = self._gate(loop, fit, attributed, live, draft)
            position = self._position_after(loop, attributed, verdict)

            version: str | None = None
            if verdict.outcome == "published":
                # 5 and 6. Publish and checkpoint. `Publisher.publish` does both, in an order that survives a kill.
                version = self.publisher.publish(loop, position, draft)
            else:
                # 6. Checkpoint alone. The live version stays.
                self.publisher.save_checkpoint(loop, position)

        return self.report(
            verdict,
            version=version,
            rows=attributed.rows,
            events=dict(attributed.outcomes),
            start=format_time(span.start),
            end=format_time(span.end),
        )

    def catch_up(self, fitted: FittedModel, live: Bundle | None) -> Verdict:
        """Take `rankd train`'s fit through steps 2 to 4 for the periods that follow its files. Nothing is written.

        The verdict is that of the last period with enough clicks to compare the fit with `live`, or else the files'.
        """
        loop, publisher = fitted.loop, self.publisher
        publisher.start_at(fitted.until)
        verdict = fitted.verdict_before_catching_up(self._periods, live)
        while span := self._next_span():
            attributed = self._attribute(loop, span, live)
            with self._project.progress.bar("Catching up with the journal", attributed.rows) as advance:
                fit = loop.fit(attributed.period, advance)
                # A live model that is already past this period has learned its rows, so it would win unfairly.
                rival = live if live and not self._periods.is_behind(span, live.manifest) else None
                result = loop.gate(fit, InMemoryCandidatesAgainstLive(attributed.scorer_for(rival)))
            if rival and fit.enough_to_judge and result.outcome in ("published", "rejected"):
                verdict = result
            publisher.position = publisher.position.after(span)
        return verdict

    def report(self, verdict: Verdict, **details: Any) -> Report:
        """Write the training status that the service shows, and return the report that the command prints."""
        position = self.publisher.position
        status = TrainingStatus(
            outcome=verdict.outcome,
            reason=verdict.reason,
            at=self._project.clock(),
            learned_until=position.until or None,
            periods=dict(position.periods),
            events=dict(position.events),
            gaps=self._files.state.gaps,
            calibration=position.calibration,
        )
        write_training_status(self._project.models, self._name, status)
        defaults: Report = {"version": None, "start": None, "end": None, "rows": 0, "events": {}}
        return {"model": self._name, **verdict._asdict(), **defaults, **details}

    def _resume(self) -> tuple[OnlineLoop, Report | None]:
        """Return the model to go on from, with a report if it is a refit that was published or rejected."""
        loop, verdict, version = resume(self._project, self.publisher, self._files, self._periods)
        return loop, self.report(verdict, version=version) if verdict else None

    def _next_span(self) -> PeriodSpan | None:
        return self._periods.next_span(self.publisher.position, self._project.models.withdrawn(self._name).values())

    def _attribute(self, loop: OnlineLoop, span: PeriodSpan, live: Bundle | None) -> AttributedPeriod:
        with self._project.progress.bar("Joining"):
            return self._periods.attribute(span, loop, live.manifest if live else None)

    def _gate(
        self, loop: OnlineLoop, fit: PeriodFit, attributed: AttributedPeriod, live: Bundle | None, draft: Path
    ) -> Verdict:
        """Export the candidate to `draft`, and judge that bundle against the live one.

        A refit that is still catching up is not exported. It is judged against its own last accepted state.
        """
        span, rows = attributed.span, fit.rows_before + attributed.rows
        reason = None
        if live:
            is_behind = self._periods.is_behind(span, live.manifest)
            reason = why_not_a_candidate_yet(live.manifest, rows, is_behind=is_behind)
        if reason:
            verdict = loop.gate(fit, self._unpublished)
            if verdict.outcome != "published":
                return verdict
            self._unpublished.accept()
            return Verdict("caught_up", reason)
        manifest_fields = {"created_at": self._project.clock(), "learned_until": span.end}
        verdict = loop.gate(fit, BundleCandidates(attributed.scorer_for(live), loop, draft, manifest_fields))
        if verdict.outcome == "published":
            loop.state.refit, loop.state.doubt = False, None
        return verdict

    def _position_after(self, loop: OnlineLoop, attributed: AttributedPeriod, verdict: Verdict) -> JournalPosition:
        """Return the position at the period's end, with the period added to its totals."""
        position = self.publisher.position.after(attributed.span)
        position.periods[verdict.outcome] += 1
        position.events.update(attributed.outcomes)
        position.calibration = loop.live_calibration or position.calibration
        return position


def _forget_deleted_users(project: Project, files: JournalFiles) -> None:
    """Remove the embeddings of newly deleted users from every checkpoint."""
    ids = deleted_feature_ids(files)
    if len(ids) > files.state.forgotten:
        forget_in_checkpoints(project.state.folder, ids[files.state.forgotten :])
        files.state.forgotten = len(ids)
        files.commit()


def _expire_journal(project: Project, files: JournalFiles, last_period_start: int, needed_from: int) -> None:
    """Remove the journal's files that are past `keep_journal`, and the snapshots that no next period starts from."""
    config = project.config
    window = config.data.label_window
    # A label with a longer window is learned from rows that lie this much further back.
    lags = [0, *(late - window for late in config.late_windows())]
    # Age is counted from the newest entry, so that a trainer whose clock is ahead removes nothing.
    oldest = min(files.newest() - config.retrain.keep_journal, earliest_needed(last_period_start - lags[-1], window))
    expire(files, oldest, *(earliest_needed(needed_from - lag, window) for lag in lags))
