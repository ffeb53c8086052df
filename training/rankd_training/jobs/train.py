"""`rankd train`: fit, report on the test rows, catch up, publish."""

from pathlib import Path
from time import perf_counter
from typing import Any

from rankd.bundles.versions import ModelsStore
from rankd.clock import Clock, system_clock
from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd_training.config import Config
from rankd_training.data.columns import Index
from rankd_training.data.file_facts import FileFacts
from rankd_training.data.log import UPDATED_AT, Log, read_log
from rankd_training.data.output import check_output, write_predictions
from rankd_training.data.samples import Samples, build_samples
from rankd_training.data.schemas import model_schema
from rankd_training.data.splits import split
from rankd_training.evaluate.report import report
from rankd_training.export.publish import publish
from rankd_training.fit.run import catch_up, fit
from rankd_training.progress import Progress


def train(
    config: Config,
    models: Path,
    name: str | None = None,
    predictions: Path | None = None,
    progress: Progress | None = None,
    clock: Clock = system_clock,
) -> dict[str, Any]:
    """Returns what `rankd train --json` prints."""
    start, progress, name = perf_counter(), progress or Progress(quiet=True), config.model_name(name)
    settings, store = config.models[name], ModelsStore(models, clock)
    if not config.data.events:
        raise config.error("data.events is needed to train.")
    with progress.bar("Reading"):
        log = read_log(config)
        assert log.events is not None
        if predictions:
            check_output(predictions, log.paths())
        schema = model_schema(config, name, log.events.roles.columns)
        samples = build_samples(FileFacts(log), schema, config.negatives.count, clock())
        parts = split(samples)
        _check_versions(log, schema, samples, parts.train)
    rows = {part: int(samples.sizes[getattr(parts, part)].sum()) for part in ("train", "validation", "test")}
    progress.say("Rows: {train:,} to train on, {validation:,} to validate, {test:,} to test.".format(**rows))
    trainer, epochs = fit(samples, parts, schema, settings, progress)
    scores = trainer.scores(parts.test)
    metrics = {"rows": rows, "test": report(samples, parts, scores), "epochs": epochs}
    if predictions:
        write_predictions(predictions, config, log.events, samples, parts.test, scores)
    catch_up(trainer, parts.later, progress)
    with progress.bar("Exporting"):
        facts = {"created_at": clock(), "probabilities": bool(config.data.label), "metrics": metrics}
        version, manifest = publish(trainer, parts.validation, store, name, facts)
    result = {"model": name, "version": version, "path": str(store.path(name, version)), "pinned": store.pinned(name)}
    result |= manifest.model_dump(include={"type", "precision", "probabilities"})
    return result | manifest.metrics | {"seconds": round(perf_counter() - start, 1)}


def _check_versions(log: Log, schema: Schema, samples: Samples, groups: Index) -> None:
    for kind, file in log.catalogues.items():
        for field in schema.side(kind):
            if file.updated_at is not None and field.name in file.table and not samples.codes(field, groups).any():
                raise RankdError(
                    f'{file.table.sources[0].path}: no value of "{field.name}" was known at any training row, going by'
                    f" {UPDATED_AT}. Remove that column if the values held before then."
                )
