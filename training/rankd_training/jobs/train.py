"""`rankd train`: fit the files, catch up with the journal, pass the gate, publish, and leave a checkpoint."""

from pathlib import Path
from time import perf_counter
from typing import Any

from rankd.bundles.bundle import Bundle
from rankd.clock import HOUR, Clock
from rankd.errors import RankdError
from rankd.settings import Settings
from rankd.store.feature_store import FeatureStore
from rankd_training.config import Config
from rankd_training.fit.data_parallel import is_first
from rankd_training.io.columns import Index
from rankd_training.io.output import check_output
from rankd_training.online.candidates import LiveScores
from rankd_training.online.file_fit import FittedModel, fit_files
from rankd_training.online.gate import Scores, Verdict
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.forgotten import forgotten_ids
from rankd_training.online.loop import InMemoryCandidates
from rankd_training.online.periods import JournalPeriods
from rankd_training.online.project import Project
from rankd_training.online.retrainer import Retrainer
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples


class GateRefusal(RankdError):
    """The gate keeps the live version."""


class _AgainstLive(InMemoryCandidates):
    """Candidates stay in memory, and are compared with the live bundle."""

    def __init__(self, scores: LiveScores) -> None:
        super().__init__()
        self._scores = scores

    def live(self, samples: Samples, groups: Index) -> Scores | None:
        return self._scores(samples, groups)


def train(
    config: Config,
    settings: Settings | None = None,
    name: str | None = None,
    *,
    predictions: Path | None = None,
    page: Path | None = None,
    force: bool = False,
    load: bool = True,
    progress: Progress | None = None,
    clock: Clock | None = None,
) -> dict[str, Any]:
    """Returns what `rankd train --json` prints; nothing in the processes that torchrun starts after the first.

    If the gate refuses the model, the live version and the checkpoint stay as they were.
    """
    start, name, project = perf_counter(), config.model_name(name), Project(config, settings, progress, clock)
    if not config.data.events:
        raise config.error("data.events is needed to train; without logs, `rankd retrain` learns from the journal.")
    if not is_first():
        fit_files(config, name, Progress(quiet=True), project.clock)
        return {}
    check_output(page, kind="page")
    models = project.models
    with project.leased():
        fitted = fit_files(
            config, name, project.progress, project.clock, models.open_live(name), predictions, page=page
        )
        _obey(verdict := fitted.verdict, name, force=force)
        with project.journal() as files:
            project.drain(files, free_store=False)  # a trainer with another state may be the one that runs each hour
            fitted.forget(forgotten_ids(files))
            periods = JournalPeriods(config, files, HOUR, files.state.complete - config.data.label_window)
            (follower := Retrainer(project, name, files, periods)).start_at(fitted.until)
            verdict = _catch_up(fitted, follower, periods, None if force else models.open_live(name), project.progress)
            _obey(verdict, name, force=force)
            loaded = _fill_store(project, files) if load else None
            with project.progress.bar("Exporting"), models.draft(name) as draft:
                until, fitted.loop.standing.refit = follower.place.until, False
                manifest = fitted.export(draft, project.clock(), until if until > fitted.until else None)
                version = follower.publish(fitted.loop, follower.place, draft)
    result: dict[str, Any] = {
        "model": name,
        "version": version,
        "path": str(models.path(name, version)),
        "pinned": models.pinned(name),
    }
    result |= {"gate": verdict.reason, "forced": verdict.outcome != "published", "loaded": loaded}
    result |= manifest.model_dump(include={"type", "precision", "probabilities"})
    return result | manifest.metrics | {"seconds": round(perf_counter() - start, 1)}


def _obey(verdict: Verdict, name: str, *, force: bool) -> None:
    if verdict.outcome != "published" and not force:
        raise GateRefusal(
            f'The gate refused the new "{name}": {verdict.reason}. The live version stays. Look at the files with'
            " `rankd check`; if the change is meant, give --force."
        )


def _catch_up(
    fitted: FittedModel, follower: Retrainer, periods: JournalPeriods, live: Bundle | None, progress: Progress
) -> Verdict:
    """Learn the journal's periods that follow the files. The verdict is that of the last gate that could tell."""
    loop, verdict = fitted.loop, fitted.verdict
    if live and not periods.bridge(fitted.until, live.manifest):
        verdict = fitted.verdict_as_it_is(live.manifest)
    while span := follower.next_span():
        found = periods.attribute(span, loop, live.manifest if live else None)
        rival = live if live and not periods.is_behind(span, live.manifest) else None
        with progress.bar("Catching up with the journal", found.rows) as advance:
            result = loop.step(found.period, _AgainstLive(LiveScores(rival, found.samples_for, found.schema)), advance)
        if rival and loop.could_tell and result.outcome in ("published", "rejected"):
            verdict = result
        follower.place.until, follower.place.carried_from = span.end, span.start
    return verdict


def _fill_store(project: Project, files: JournalFiles) -> dict[str, int] | None:
    """Load a store that has never been loaded. One that lost what the service had written needs more than the files."""
    if project.on_store(FeatureStore.is_filled):
        return None
    if (resets := files.state.resets) and files.first_event(0, resets[-1]) is not None:
        project.progress.say("The store has been emptied; `rankd restore` rebuilds it.")
        return None
    counts = project.load()
    project.drain(files, free_store=False)  # so that `rankd restore` knows of it
    return counts
