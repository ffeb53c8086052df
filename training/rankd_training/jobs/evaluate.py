"""`rankd evaluate`: measure the scores that another ranker left in the log, beside rankd's for the same rows."""

from typing import Any

import numpy as np
import polars as pl

from rankd.clock import system_clock
from rankd.errors import RankdError
from rankd.memory import release_memory
from rankd_training.config import Config
from rankd_training.evaluate.metrics import Metrics, auc_interval, user_clusters
from rankd_training.evaluate.report import measure_head, rows_with_scores
from rankd_training.fit.epochs import fit
from rankd_training.io.columns import numbers
from rankd_training.progress import Progress
from rankd_training.samples.data_files import read_log
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import split


def evaluate(config: Config, column: str, name: str | None = None, progress: Progress | None = None) -> dict[str, Any]:
    """Fit a model, and return what `rankd evaluate --json` prints. It touches no store and no registry.

    A published version has also learned the test rows, so it cannot be used. Both rankers are measured on those test
    rows that have a score in `column`.
    """
    progress = progress or Progress(quiet=True)
    name = config.model_name(name)
    if not (config.data.events and config.data.label):
        raise config.error("evaluate needs data.events with a label, since drawn negatives have no logged score.")
    if config.data.shown:
        raise config.error("evaluate needs a score for each shown item, and with data.shown a row is a whole request.")
    with progress.bar("Reading"):
        log = read_log(config, also=[column])
        assert log.events is not None
        log.events.table.require(column, "--scores")
        logged = numbers(log.events.table, column)
        schema = model_schema(config, name, log.events.roles.columns)
        samples = build_samples(FileSource(log), schema, 0, system_clock())
        parts = split(samples)
    del log  # the files' text is the largest thing in memory
    release_memory()
    test_rows = samples.rows_of(parts.test)
    logged = logged.gather(samples.column("row")[test_rows])
    if logged.null_count() == len(logged):
        raise RankdError(f'None of the {len(logged):,} test rows has a score in the column "{column}".')

    trainer, _ = fit(samples, parts, schema, config.models[name], progress)
    scored = logged.is_not_null().to_numpy()
    ours = rows_with_scores(samples, test_rows[scored], trainer.heads(parts.test)[scored])
    theirs = ours.with_columns(score=logged.drop_nulls())
    labels = ours["label"].to_numpy()
    gain = None
    if not schema.heads[0].regression:
        gain = auc_interval(labels, ours["score"].to_numpy(), user_clusters(ours), theirs["score"].to_numpy())
    return {
        "model": name,
        "type": config.models[name].type,
        "column": column,
        "rankd": measure_head(samples, ours),
        "logged": _measure_logged(samples, theirs),
        "auc_gain_interval": gain,
        "rows_without_score": int(np.count_nonzero(~scored)),
    }


def _measure_logged(samples: Samples, rows: pl.DataFrame) -> Metrics:
    """Scores outside 0 to 1 are no probabilities. They only order the items, and have no log loss or calibration."""
    metrics = measure_head(samples, rows)
    if not samples.heads[0].regression and not rows["score"].is_between(0, 1).all():
        metrics["log_loss"] = metrics["calibration"] = None
    return metrics
