"""Fitting a model to the config's files and judging it on their test rows, for `rankd train` and for a refit."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import Manifest
from rankd.clock import DAY, Clock
from rankd.errors import RankdError
from rankd.features.schema import Field, Schema
from rankd.memory import release_memory
from rankd_training.config import Config
from rankd_training.evaluate.importance import permutation_importance
from rankd_training.evaluate.page import collect_results, write_page
from rankd_training.evaluate.report import report, rows_with_scores
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.data_parallel import is_main_process, process_group
from rankd_training.fit.epochs import fit
from rankd_training.io.columns import Index
from rankd_training.io.output import check_output, score_columns
from rankd_training.online.candidates import LiveScorer, lineage
from rankd_training.online.gate import NO_LIVE_MODEL, Scores, Verdict
from rankd_training.online.gate_for_files import HeldOutScores, judge_fit, measure_fit, refuse_stale_fit
from rankd_training.online.loop import OnlineLoop
from rankd_training.online.periods import JournalPeriods
from rankd_training.online.two_stages import learn_held_out
from rankd_training.progress import Progress
from rankd_training.samples.data_files import DataFiles, read_log
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.point_in_time import Times
from rankd_training.samples.predictions import write_predictions
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import check_updated_at, split, untested_labels

_OUTLIER_GAP = 7 * DAY  # a row that is dated this long after nearly all others is taken to be misdated


class FittedModel(NamedTuple):
    """A model that has learned the config's files, and can go on with the journal."""

    loop: OnlineLoop
    until: int  # where the files end and the journal takes over; 0 if their rows have no times
    samples: Samples
    validation: Index
    metrics: dict[str, Any]
    verdict: Verdict  # the gate's verdict from the files alone

    def verdict_before_catching_up(self, periods: JournalPeriods, live: Bundle | None) -> Verdict:
        """Return `verdict`, or a rejection if the files are stale and the journal cannot bring the fit up to date."""
        if live and self.verdict.outcome == "published" and not periods.can_catch_up(self.until, live.manifest):
            return refuse_stale_fit(int(self.samples.times[0]), self.until, live.manifest) or self.verdict
        return self.verdict

    def forget(self, ids: NDArray[np.uint64]) -> None:
        """Remove the embeddings of deleted users, whose rows the files may still hold."""
        assert self.loop.trainer is not None
        self.loop.trainer.table.forget(ids)

    def export(self, folder: Path, now: int, learned_until: int | None = None) -> Manifest:
        """Write the model to `folder` as a bundle. `learned_until` is set if it has learned from the journal too."""
        trainer = self.loop.trainer
        assert trainer is not None
        trainer.use(self.samples)
        fields = lineage(self.loop) | {"created_at": now, "metrics": self.metrics, "learned_until": learned_until}
        return write_bundle(trainer, self.validation, folder, fields).manifest


def fit_files(
    config: Config,
    name: str,
    progress: Progress,
    clock: Clock,
    live: Bundle | None = None,
    *,
    predictions: Path | None = None,
    page: Path | None = None,
    with_vector_size: Callable[[Field], Field] | None = None,
) -> FittedModel:
    """Read the files, fit and test the model, learn the held-out rows too, and judge the result against `live`.

    A refit passes `with_vector_size`, which finds a vector's length in the journal. A feature that the files lack is
    then no error, and is learned from the journal later.
    """
    lenient = with_vector_size is not None
    with progress.bar("Reading"):
        log = read_log(config, lenient=lenient)
        assert log.events is not None
        if predictions:
            check_output(predictions, log.paths())
        fields = [
            with_vector_size(field) if with_vector_size and not any(log.has_column(field, log.events)) else field
            for field in config.fields
        ]
        schema = model_schema(config, name, log.events.roles.columns, fields=fields)
        samples = build_samples(FileSource(log, lenient=lenient), schema, config.negatives.count, clock())
        parts = split(samples)
        check_updated_at(log, schema, samples, parts.train)
        live_scores = _score_with_live_model(live, log, schema, samples, parts.test, clock())
    warnings = log.warnings()
    events = log.events if predictions else None
    del log  # the files' text is the largest thing in memory
    release_memory()
    for warning in (*warnings, *untested_labels(samples, parts)):
        progress.say(warning)
    rows = {part: int(samples.sizes[getattr(parts, part)].sum()) for part in ("train", "validation", "test")}
    progress.say("Rows: {train:,} to train on, {validation:,} to validate, {test:,} to test.".format(**rows))

    with process_group():
        trainer, epochs = fit(samples, parts, schema, config.models[name], progress)

    test_heads = trainer.heads(parts.test)
    metrics = {"rows": rows, "test": report(samples, parts, test_heads), "epochs": epochs}
    if predictions and events:
        scores = score_columns(test_heads, schema, trainer.config.score)
        write_predictions(predictions, config, events, samples, parts.test, scores)
    if page:
        importance = permutation_importance(trainer.batches, parts.test, trainer.predictor())
        test_rows = rows_with_scores(samples, samples.rows_of(parts.test), test_heads)
        results = collect_results(name, samples, test_rows, metrics["test"], epochs, importance)
        write_page(page, f"rankd train: {name} ({trainer.config.type})", [results])

    held_out = parts.later if is_main_process() else parts.later[:0]
    held_out_heads = learn_held_out(trainer, held_out, progress, live.manifest.knows_until if live else 0)
    until = _end_of_files(samples.times, clock()) if samples.timed else 0
    loop = OnlineLoop.after_fit(trainer, parts.test)
    loop.state.file_fit = record = measure_fit(samples, parts.test, test_heads, until)

    verdict = NO_LIVE_MODEL
    if live:
        # The live model may know all that came before a test row, so the candidate gets the same advantage.
        is_test = np.isin(held_out, parts.test)
        candidate = held_out_heads[is_test.repeat(samples.sizes[held_out])] if is_test.any() else test_heads
        verdict = judge_fit(record, HeldOutScores(samples, parts.test, candidate, *live_scores), live.manifest)
        loop.state.refit = True
    return FittedModel(loop, until, samples, parts.validation, metrics, verdict)


def _end_of_files(times: Times, now: int) -> int:
    """Return the time of the last plausible row. A few misdated rows must not make an old export pass for a new one."""
    plausible = times[times <= min(now, np.quantile(times, 0.995, method="lower") + _OUTLIER_GAP)]
    return int(plausible.max()) if len(plausible) else now


def _score_with_live_model(
    live: Bundle | None, log: DataFiles, schema: Schema, samples: Samples, test: Index, now: int
) -> tuple[Scores | None, Scores | None]:
    """Return the live model's heads on the test rows, with and without counters and histories, if it can read them."""

    @cache
    def samples_for(other: Schema) -> Samples:
        return build_samples(FileSource(log, lenient=True), other, log.config.negatives.count, now)

    scorer = LiveScorer(live, samples_for, schema)
    try:
        return scorer(samples, test), scorer(samples, test, hide_events=True)
    except RankdError:  # a column no longer has the type that the live model reads
        return None, None
