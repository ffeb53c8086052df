"""`rankd replay`: the hourly loop over logged files, from nothing. Each period is scored before it is learned."""

from collections.abc import Collection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl

from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.evaluate.importance import permutation_importance
from rankd_training.evaluate.page import collect_results, write_page
from rankd_training.evaluate.report import replay_report, rows_with_scores
from rankd_training.io.output import check_output, score_columns
from rankd_training.online.loop import OnlineLoop
from rankd_training.online.replay import replay_periods
from rankd_training.progress import Progress
from rankd_training.samples.data_files import read_log
from rankd_training.samples.dataset import build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.predictions import write_predictions
from rankd_training.samples.schemas import model_schema


def replay(
    config: Config,
    every: int,
    name: str | None = None,
    *,
    without: Collection[str] = (),
    seed: int | None = None,
    learn_until: int | None = None,
    report_from: int | None = None,
    predictions: Path | None = None,
    page: Path | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Replay the config's events, and return what `rankd replay --json` prints. It touches no store and no registry.

    `without` names the parts to leave out for an ablation, as the option of that name does.
    """
    start = perf_counter()
    progress = progress or Progress(quiet=True)
    name = config.model_name(name)
    data, settings = config.data, config.models[name]
    check_output(page, kind="page")
    with progress.bar("Reading"):
        log = read_log(config)
        if log.events is None or "time" not in log.events:
            raise config.error("replay needs data.events, with the time of each row.")
        if predictions:
            check_output(predictions, log.paths())
        schema = model_schema(config, name, log.events.roles.columns, without=without)
        samples = build_samples(FileSource(log), schema, config.negatives.count)
    if data.label and data.delay > data.label_window:
        raise config.error("data.label_delay is longer than data.label_window, so no click would label its row.")

    if "id-dropout" in without:
        settings = settings.model_copy(update={"id_dropout": 0.0})
    if seed is not None:
        settings = settings.model_copy(update={"seed": seed})
    loop = OnlineLoop(schema, settings, two_stages="two-stages" not in without, gate="gate" not in without)
    scores, outcomes = replay_periods(loop, samples, config, every, learn_until, progress)

    served = np.flatnonzero(~np.isnan(scores[samples.starts[:-1], 0]))
    if not len(served):
        raise RankdError(
            "No row had a model to score it: the events end before a period's labels are in. Lower --every."
        )
    if predictions:
        columns = score_columns(scores[samples.rows_of(served)], schema, settings.score)
        write_predictions(predictions, config, log.events, samples, served, columns)
    report = replay_report(samples, scores, every, report_from)
    if page and loop.trainer:
        rows = rows_with_scores(samples, samples.rows_of(served), scores[samples.rows_of(served)])
        rows = rows.filter(report_from is None or pl.col("time") >= report_from)
        unlearned = np.flatnonzero((samples.times + data.label_window) // every >= samples.times[-1] // every)
        loop.trainer.use(samples)
        importance = permutation_importance(loop.trainer.batches, unlearned, loop.trainer.predictor())
        results = collect_results(name, samples, rows, report, (), importance)
        write_page(page, f"rankd replay: {name} ({settings.type})", [results])
    return {
        "model": name,
        "type": settings.type,
        "probabilities": bool(data.label),
        "periods": outcomes,
        "test": report,
        "seconds": round(perf_counter() - start, 1),
    }
