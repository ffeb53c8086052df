"""`rankd train`: fit, report on the test rows, catch up, publish, and leave a checkpoint for `rankd retrain`."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from rankd.bundles.manifest import Manifest
from rankd.bundles.remote import open_models
from rankd.bundles.versions import ModelsStore
from rankd.clock import Clock, system_clock
from rankd.features.schema import Field
from rankd.memory import release_memory
from rankd_training.config import Config
from rankd_training.data.columns import Index
from rankd_training.data.file_facts import FileFacts
from rankd_training.data.log import read_log
from rankd_training.data.output import check_output, score_columns, write_predictions
from rankd_training.data.samples import build_samples
from rankd_training.data.schemas import model_schema
from rankd_training.data.splits import check_versions, split, untested_labels
from rankd_training.evaluate.page import check_page, run_of, write_page
from rankd_training.evaluate.report import report, scored
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.checkpoint import Checkpoint, Place
from rankd_training.fit.importance import importance
from rankd_training.fit.loop import Loop
from rankd_training.fit.run import catch_up, fit
from rankd_training.fit.team import is_first, joining
from rankd_training.progress import Progress
from rankd_training.state import State


class Fitted(NamedTuple):
    loop: Loop
    until: int  # the journal follows the files from here
    validation: Index
    facts: dict[str, Any]  # for the manifest

    def publish(self, store: ModelsStore, name: str, checkpoint: Checkpoint, place: Place) -> tuple[str, Manifest]:
        assert self.loop.trainer is not None
        with store.draft(name) as draft:
            manifest = write_bundle(self.loop.trainer, self.validation, draft, self.facts).manifest
            with checkpoint.lock:
                checkpoint.save(self.loop, place.model_copy(update={"draft": draft.name}))
                return store.publish(draft), manifest


def train(
    config: Config,
    models: Path,
    name: str | None = None,
    predictions: Path | None = None,
    progress: Progress | None = None,
    clock: Clock = system_clock,
    state: Path | None = None,
    page: Path | None = None,
) -> dict[str, Any]:
    """Returns what `rankd train --json` prints; nothing in the processes that torchrun starts after the first."""
    start, progress, name = perf_counter(), progress or Progress(quiet=True), config.model_name(name)
    if not config.data.events:
        raise config.error("data.events is needed to train; without logs, `rankd retrain` learns from the journal.")
    if not is_first():
        fit_files(config, name, Progress(quiet=True), clock)
        return {}
    check_page(page)
    store, saved = open_models(models, clock), State(config, state)
    checkpoint, fitted = (
        Checkpoint(saved.folder, config, name),
        fit_files(config, name, progress, clock, predictions, page=page),
    )
    with progress.bar("Exporting"):
        version, manifest = fitted.publish(
            store, name, checkpoint, Place(until=fitted.until, carried_from=fitted.until)
        )
    saved.push()
    result = {"model": name, "version": version, "path": str(store.path(name, version)), "pinned": store.pinned(name)}
    result |= manifest.model_dump(include={"type", "precision", "probabilities"})
    return result | manifest.metrics | {"seconds": round(perf_counter() - start, 1)}


def fit_files(
    config: Config,
    name: str,
    progress: Progress,
    clock: Clock,
    predictions: Path | None = None,
    sized: Callable[[Field], Field] | None = None,
    page: Path | None = None,
) -> Fitted:
    """With `sized`, which gives a vector its length, a feature that the files lack is left to the journal."""
    with progress.bar("Reading"):
        log = read_log(config, lenient=bool(sized))
        assert log.events is not None
        if predictions:
            check_output(predictions, log.paths())
        fields = [sized(f) if sized and not any(log.has_column(f, log.events)) else f for f in config.fields]
        schema = model_schema(config, name, log.events.roles.columns, fields=fields)
        samples = build_samples(FileFacts(log, lenient=bool(sized)), schema, config.negatives.count, clock())
        parts = split(samples)
        check_versions(log, schema, samples, parts.train)
    warnings, events = log.warnings(), log.events if predictions else None
    del log  # the files' text is the largest thing in memory
    release_memory()
    for warning in (*warnings, *untested_labels(samples, parts)):
        progress.say(warning)
    rows = {part: int(samples.sizes[getattr(parts, part)].sum()) for part in ("train", "validation", "test")}
    progress.say("Rows: {train:,} to train on, {validation:,} to validate, {test:,} to test.".format(**rows))
    with joining():
        trainer, epochs = fit(samples, parts, schema, config.models[name], progress)
    heads = trainer.heads(parts.test)
    metrics = {"rows": rows, "test": report(samples, parts, heads), "epochs": epochs}
    if predictions and events:
        scores = score_columns(heads, schema, trainer.config.score)
        write_predictions(predictions, config, events, samples, parts.test, scores)
    if page:
        results = metrics["test"], epochs, importance(trainer, parts.test)
        run = run_of(name, samples, scored(samples, samples.rows_of(parts.test), heads), *results)
        write_page(page, f"rankd train: {name} ({trainer.config.type})", [run])
    catch_up(trainer, parts.later if is_first() else parts.later[:0], progress)
    facts = {"created_at": clock(), "probabilities": bool(config.data.label), "metrics": metrics}
    facts["learned_rows"] = len(samples.rows)
    until = min(int(samples.times.max()), clock()) if samples.timed else 0
    return Fitted(Loop.after_fit(trainer, parts.test), until, parts.validation, facts)
