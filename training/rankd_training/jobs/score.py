"""`rankd score`: the scores that a published bundle gives a file's rows, each at its own moment."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rankd.bundles.bundle import Bundle
from rankd.clock import Clock, system_clock
from rankd.errors import RankdError
from rankd.registry.remote import open_registry
from rankd.settings import Settings
from rankd_training.config import Config
from rankd_training.io.data_files import read_log
from rankd_training.io.event_tables import EVENTS, EventTable, column_names, read_labels, read_roles
from rankd_training.io.files import read_table
from rankd_training.io.log_shapes import from_lists
from rankd_training.io.output import check_output, score_columns, write_scores
from rankd_training.progress import Progress
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import build_samples
from rankd_training.samples.file_source import FileSource


def score(
    config: Config,
    settings: Settings,
    file: Path,
    output: Path,
    name: str | None = None,
    progress: Progress | None = None,
    clock: Clock = system_clock,
) -> dict[str, Any]:
    """Profiles, items and histories come from the config's files, and from the file's own clicks."""
    progress, store = progress or Progress(quiet=True), open_registry(settings.models)
    name = store.resolve(name)
    version = store.current(name)
    bundle = Bundle(store.path(name, version), allow_int8=settings.precision == "auto", threads=settings.threads)
    with progress.bar("Reading"):
        names, data = column_names(config) | {field.name for field in bundle.schema.fields}, config.data
        table = read_table(Path(), str(file), names, data.columns.get("events", ()), data.encoding)
        table = from_lists(config, table, labelled=False) if data.shown in table and len(table) else table
        log = read_log(config, lenient=True)
        check_output(output, [source.path for source in table.sources] + log.paths())
        if not len(table):
            raise RankdError(f"{file} has no rows.")
        roles = pl.DataFrame(read_roles(config, table) | read_labels(config, table, blank=0))
        roles = roles.with_columns(part=pl.lit(EVENTS, pl.Int8))
        for field in bundle.schema.fields:
            if field.name in (bundle.schema.user_id, bundle.schema.item_id):
                table.require(field.name, f"features.{field.side}")
        samples = build_samples(FileSource(log, EventTable(table, roles)), bundle.schema, 0, clock())
    scores = np.zeros((len(table), len(bundle.schema.heads)), np.float32)
    source = samples.column("row")
    with progress.bar("Scoring", len(table)) as advance:
        for batch in Batches(samples, bundle.schema, bundle.vocabulary).of(np.arange(len(samples)), 256):
            scores[source[batch.rows[batch.mask]]] = bundle.graph.heads(batch.inputs)[batch.mask]
            advance(int(batch.mask.sum()))
    write_scores(output, table.as_named(table.frame), score_columns(scores, bundle.schema, bundle.manifest.formula))
    return {"model": name, "version": version, "precision": bundle.precision, "rows": len(table), "output": str(output)}
