"""`rankd score`: batch scoring of a file's rows with a published model, each row as of its own moment.

A point-in-time join takes the place of serving's fetch step. The encoder and `Bundle.predict` are serving's own.
"""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rankd.bundles.bundle import Bundle, Prediction
from rankd.clock import Clock, system_clock
from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd.registry.remote import open_registry
from rankd.settings import Settings
from rankd_training.config import Config
from rankd_training.io.event_tables import EVENTS, EventTable, column_names, read_labels, read_roles
from rankd_training.io.files import Table, read_table
from rankd_training.io.log_shapes import explode_shown_lists
from rankd_training.io.output import check_output, prediction_columns, write_scores
from rankd_training.progress import Progress
from rankd_training.samples.batches import Batches
from rankd_training.samples.data_files import DataFiles, read_log
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource

_BATCH_ROWS = 256


def score(
    config: Config,
    settings: Settings,
    file: Path,
    output: Path,
    name: str | None = None,
    progress: Progress | None = None,
    clock: Clock = system_clock,
) -> dict[str, Any]:
    """Write the file's rows to `output` with their scores, and return a summary of the run.

    Profiles, items and histories come from the config's files, and from the scored file's own clicks.
    """
    progress = progress or Progress(quiet=True)
    registry = open_registry(settings.models)
    name = registry.resolve(name)
    version = registry.current(name)
    bundle = Bundle(registry.path(name, version), allow_int8=settings.precision == "auto", threads=settings.threads)
    with progress.bar("Reading"):
        table = _read_rows(config, file, bundle.schema)
        log = read_log(config, lenient=True)
        check_output(output, [source.path for source in table.sources] + log.paths())
        if not len(table):
            raise RankdError(f"{file} has no rows.")
        samples = _join_features(config, table, log, bundle.schema, clock())
    heads, scores = _predict(bundle, samples, len(table), progress)
    write_scores(output, table.with_original_names(table.frame), prediction_columns(scores, heads, bundle.formula))
    return {"model": name, "version": version, "precision": bundle.precision, "rows": len(table), "output": str(output)}


def _read_rows(config: Config, file: Path, schema: Schema) -> Table:
    """Read the file. If each of its rows holds a list of shown items, each item gets a row of its own."""
    data = config.data
    names = column_names(config) | {field.name for field in schema.fields}
    table = read_table(Path(), str(file), names, data.columns.get("events", ()), data.encoding)
    return explode_shown_lists(config, table, labelled=False) if data.shown in table and len(table) else table


def _join_features(config: Config, table: Table, log: DataFiles, schema: Schema, now: int) -> Samples:
    """Give each row the features that serving would have fetched at its moment, which is `now` if it has none."""
    roles = pl.DataFrame(read_roles(config, table) | read_labels(config, table, blank=0))
    roles = roles.with_columns(part=pl.lit(EVENTS, pl.Int8))
    for field in schema.fields:
        if field.name in (schema.user_id, schema.item_id):
            table.require(field.name, f"features.{field.side}")
    return build_samples(FileSource(log, EventTable(table, roles)), schema, 0, now)


def _predict(bundle: Bundle, samples: Samples, count: int, progress: Progress) -> Prediction:
    """The heads [count, H] and the scores [count] of the file's rows, in the file's order."""
    heads = np.zeros((count, len(bundle.schema.heads)), np.float32)
    scores = np.zeros(count, np.float32)
    file_rows = samples.column("row")
    with progress.bar("Scoring", count) as advance:
        for batch in Batches(samples, bundle.schema, bundle.vocabulary).of(np.arange(len(samples)), _BATCH_ROWS):
            prediction = bundle.predict(batch.inputs)
            rows = file_rows[batch.rows[batch.mask]]
            heads[rows] = prediction.heads[batch.mask]
            scores[rows] = prediction.scores[batch.mask]
            advance(len(rows))
    return Prediction(heads, scores)
