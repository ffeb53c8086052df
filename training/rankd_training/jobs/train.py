"""`rankd train`: fit, report on the test rows, catch up, publish."""

from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.bundles.versions import ModelsStore
from rankd.clock import Clock, system_clock
from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd_training.config import Config
from rankd_training.data.columns import Index
from rankd_training.data.log import UPDATED_AT, Events, Log, read_log
from rankd_training.data.output import check_output, with_column, write_scores
from rankd_training.data.samples import Samples, build_samples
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
        schema = model_schema(config, name, log.events)
        samples = build_samples(log, log.events, schema, seed=0, now=clock())
        parts = split(samples)
        _check_versions(log, schema, samples, parts.train)
    rows = {part: int(samples.sizes[getattr(parts, part)].sum()) for part in ("train", "validation", "test")}
    progress.say("Rows: {train:,} to train on, {validation:,} to validate, {test:,} to test.".format(**rows))
    trainer, epochs = fit(samples, parts, schema, settings, progress)
    scores = trainer.scores(parts.test)
    metrics = {"rows": rows, "test": report(samples, parts, scores), "epochs": epochs}
    if predictions:
        _write_predictions(predictions, config, log.events, samples, parts.test, scores)
    if len(parts.later):
        catch_up(trainer, parts.later, progress)
    with progress.bar("Exporting"):
        facts = {"created_at": clock(), "probabilities": bool(config.data.label), "metrics": metrics}
        version, manifest = publish(trainer, parts.validation, store, name, facts)
    result = {"model": name, "version": version, "path": str(store.path(name, version)), "pinned": store.pinned(name)}
    result |= manifest.model_dump(include={"type", "precision", "probabilities"})
    return result | manifest.metrics | {"seconds": round(perf_counter() - start, 1)}


def model_schema(config: Config, name: str, events: Events) -> Schema:
    """The configured fields, and the history where both the data and the model have one."""
    data, wanted = config.data, config.models[name].needs_history()
    if not any(field.side in ("item", "candidate") and not field.dense for field in config.fields):
        raise config.error(
            "candidates can only be told apart by a feature under [features.item] or [features.candidate]."
        )
    if "time" not in events and (timed := [field.name for field in config.fields if field.type == "time"]):
        raise config.error(f'the age of "{timed[0]}" needs the time of each event; name its column in data.timestamp.')
    items = [field for field in config.fields if field.side == "item" and field.type in ("category", "tags", "text")]
    fields = (
        config.history.fields or tuple(f.name for f in items if f.name == data.item_id) or tuple(f.name for f in items)
    )
    columns = {"user": data.user_id, "item": data.item_id, "time": data.timestamp}
    lacks = [f'the events have no column "{column}"' for role, column in columns.items() if role not in events]
    lacks += ["history.length is 0"] * (not config.history.length) + ["no item feature describes its entries"] * (
        not fields
    )
    if lacks and (wanted or (wanted is None and config.history.model_fields_set and config.history.length)):
        raise config.error(f"models.{name} is to read a history, but {lacks[0]}.")
    history = {} if lacks or wanted is False else {"history_length": config.history.length, "history_fields": fields}
    return Schema.model_validate({"fields": config.fields, "user_id": data.user_id, "item_id": data.item_id, **history})


def _check_versions(log: Log, schema: Schema, samples: Samples, groups: Index) -> None:
    for kind, file in log.catalogues.items():
        for field in schema.side(kind):
            if file.updated_at is not None and field.name in file.table and not samples.codes(field, groups).any():
                raise RankdError(
                    f'{file.table.sources[0].path}: no value of "{field.name}" was known at any training row, going by'
                    f" {UPDATED_AT}. Remove that column if the values held before then."
                )


def _write_predictions(
    path: Path, config: Config, events: Events, samples: Samples, groups: Index, scores: NDArray[np.float32]
) -> None:
    """In the order of the file. Drawn negatives follow their click, with their own item and a `label` of 0."""
    rows = samples.rows[samples.rows_of(groups)].with_columns(score=scores).sort("row", maintain_order=True)
    frame = events.table.frame[rows["row"]]
    if not config.data.label:
        of_items = {field.name for field in config.fields if field.side == "item"} & set(frame.columns)
        frame = frame.with_columns(pl.when(~rows["drawn"]).then(pl.col(name)) for name in of_items)
        frame = frame.with_columns(samples.item_ids.gather(rows["item"]).alias(config.data.item_id))
        frame = with_column(frame, rows["label"])
    write_scores(path, events.table.as_named(frame), rows["score"].to_numpy())
