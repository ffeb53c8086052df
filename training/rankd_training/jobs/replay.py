"""`rankd replay`: the hourly loop over logged files, from nothing. Each period is scored before it is learned."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl

from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.evaluate.page import run_of, write_page
from rankd_training.evaluate.report import replay_report, scored
from rankd_training.fit.importance import importance
from rankd_training.io.data_files import read_log
from rankd_training.io.output import check_output, score_columns
from rankd_training.online.loop import InMemoryCandidates, OnlineLoop, Period
from rankd_training.online.two_stages import LateLabels
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.predictions import write_predictions
from rankd_training.samples.schemas import model_schema

_NO_HISTORY = {"history_length": 0, "history_fields": ()}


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
    """Returns what `rankd replay --json` prints. It publishes nothing, and touches no store."""
    start, progress, name = perf_counter(), progress or Progress(quiet=True), config.model_name(name)
    data, settings = config.data, config.models[name]
    check_output(page, kind="page")
    with progress.bar("Reading"):
        log = read_log(config)
        if log.events is None or "time" not in log.events:
            raise config.error("replay needs data.events, with the time of each row.")
        if predictions:
            check_output(predictions, log.paths())
        if "history" in without and settings.needs_history():
            raise config.error(f"models.{name} cannot do without its history.")
        off = ({"counters": 0, "counter_fields": ()} if "counters" in without else {}) | (
            _NO_HISTORY if "history" in without else {}
        )
        schema = model_schema(config, name, log.events.roles.columns, **off)
        samples = build_samples(FileSource(log), schema, config.negatives.count)
    if data.label and data.delay > data.label_window:
        raise config.error("data.label_delay is longer than data.label_window, so no click would label its row.")
    changes = ({"id_dropout": 0.0} if "id-dropout" in without else {}) | ({} if seed is None else {"seed": seed})
    loop = OnlineLoop(
        schema, settings.model_copy(update=changes), two_stages="two-stages" not in without, gate="gate" not in without
    )
    scores, outcomes = _run(loop, samples, every, config, learn_until, progress)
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
        rows = scored(samples, samples.rows_of(served), scores[samples.rows_of(served)])
        loop.trainer.use(samples)
        unlearned = np.flatnonzero((samples.times + data.label_window) // every >= samples.times[-1] // every)
        shown = rows.filter(report_from is None or pl.col("time") >= report_from)
        run = run_of(name, samples, shown, report, (), importance(loop.trainer, unlearned))
        write_page(page, f"rankd replay: {name} ({settings.type})", [run])
    result = {"model": name, "type": settings.type, "probabilities": bool(data.label), "periods": outcomes}
    return result | {"test": report, "seconds": round(perf_counter() - start, 1)}


def _run(
    loop: OnlineLoop, samples: Samples, every: int, config: Config, learn_until: int | None, progress: Progress
) -> tuple[Any, dict[str, int]]:
    """At the start of each period, learn the rows whose label window has closed since the last one."""
    scores, release, outcomes = np.full(samples.targets.shape, np.nan, np.float32), InMemoryCandidates(), Counter[str]()
    late, carried = config.late_windows(), np.zeros(0, np.intp)
    serving, early = samples.times // every, samples.without([name for names in late.values() for name in names])
    closing = [(samples.times + window) // every + 1 for window in (config.data.label_window, *late)]
    with progress.bar("Replaying", len(samples.rows)) as advance:
        for tick in np.unique(np.concatenate([serving, *closing]).clip(max=serving[-1])).tolist():
            shown, closed, *aged = (np.arange(*ticks.searchsorted([tick, tick + 1])) for ticks in (serving, *closing))
            parts = [LateLabels(samples, *part) for part in zip(aged, late.values(), strict=True) if len(part[0])]
            if (len(closed) or parts) and (learn_until is None or tick * every <= learn_until):
                verdict = loop.step(Period(early, closed, carried, parts), release)
                carried = loop.gate.astype(np.intp)
                outcomes[verdict.outcome] += 1
                if verdict.outcome == "published":
                    release.accept()
            if (found := release.live(samples, shown)) is not None:
                scores[samples.rows_of(shown)] = found
            advance(int(samples.sizes[shown].sum()))
    return scores, dict(outcomes)
