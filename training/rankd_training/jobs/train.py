"""`rankd train`: fit the files, catch up with the journal, pass the gate, publish, and leave a checkpoint."""

from pathlib import Path
from time import perf_counter
from typing import Any

from rankd.bundles.bundle import Bundle
from rankd.clock import HOUR, Clock
from rankd.errors import RankdError
from rankd.registry.versions import ModelRegistry
from rankd.settings import Settings
from rankd.store.feature_store import FeatureStore
from rankd_training.config import Config
from rankd_training.fit.data_parallel import is_main_process
from rankd_training.io.output import check_output
from rankd_training.jobs.fill_store import load_project
from rankd_training.online.file_fit import fit_files
from rankd_training.online.gate import Verdict
from rankd_training.online.journal.deletions import deleted_feature_ids
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.project import Project
from rankd_training.online.retrainer import Retrainer
from rankd_training.progress import Progress


class GateRefusal(RankdError):
    """The gate in `online/gate.py` has rejected the new model, so the live version stays."""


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
    """Train and publish one model, and return what `rankd train --json` prints.

    If the gate refuses the model, this raises GateRefusal, and the live version and the checkpoint stay as they were.
    Under torchrun, the processes after the first only share the fit, and return an empty result.
    """
    start = perf_counter()
    name = config.model_name(name)
    project = Project(config, settings, progress, clock)
    if not config.data.events:
        raise config.error("data.events is needed to train; without logs, `rankd retrain` learns from the journal.")
    if not is_main_process():
        fit_files(config, name, Progress(quiet=True), project.clock)
        return {}
    check_output(page, kind="page")
    models = project.models
    with project.leased():
        live = models.open_live(name)
        fitted = fit_files(config, name, project.progress, project.clock, live, predictions=predictions, page=page)
        _stop_if_refused(fitted.verdict, name, force=force)
        with project.journal() as files:
            project.drain(files, free_store=False)  # the hourly trainer may have another state, and need these entries
            fitted.forget(deleted_feature_ids(files))
            retrainer = Retrainer(project, name, files, HOUR, files.state.complete - config.data.label_window)
            live = None if force else _reopen_if_replaced(models, name, live)
            verdict = retrainer.catch_up(fitted, live)
            _stop_if_refused(verdict, name, force=force)
            loaded = _load_new_store(project, files) if load else None
            with project.progress.bar("Exporting"), models.draft(name) as draft:
                fitted.loop.state.refit = False
                position = retrainer.publisher.position
                learned_until = position.until if position.until > fitted.until else None
                manifest = fitted.export(draft, project.clock(), learned_until)
                version = retrainer.publisher.publish(fitted.loop, position, draft)
    return {
        "model": name,
        "version": version,
        "path": str(models.path(name, version)),
        "pinned": models.pinned(name),
        "gate": verdict.reason,
        "forced": verdict.outcome != "published",
        "loaded": loaded,
        **manifest.model_dump(include={"type", "precision", "probabilities"}),
        **manifest.metrics,
        "seconds": round(perf_counter() - start, 1),
    }


def _stop_if_refused(verdict: Verdict, name: str, *, force: bool) -> None:
    if verdict.outcome != "published" and not force:
        raise GateRefusal(
            f'The gate refused the new "{name}": {verdict.reason}. The live version stays. Look at the files with'
            " `rankd check`; if the change is meant, give --force."
        )


def _reopen_if_replaced(models: ModelRegistry, name: str, live: Bundle | None) -> Bundle | None:
    """Return the bundle that is live now. A `retrain` or a rollback may have replaced `live` during the fit."""
    if live and models.preferred(name)[:1] == [live.version]:
        return live
    return models.open_live(name)


def _load_new_store(project: Project, files: JournalFiles) -> dict[str, int] | None:
    """Load a store that has never been loaded. One that lost the service's writes needs `rankd restore` instead."""
    if project.on_store(FeatureStore.is_filled):
        return None
    resets = files.state.resets
    if resets and files.first_event(0, resets[-1]) is not None:
        project.progress.say("The store has been emptied; `rankd restore` rebuilds it.")
        return None
    counts = load_project(project)
    project.drain(files, free_store=False)  # so that `rankd restore` can bring back what was loaded
    return counts
