"""Fitting a model to the config's files, and judging it on their test rows."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import Manifest
from rankd.clock import DAY, HOUR, Clock
from rankd.errors import RankdError
from rankd.features.schema import Field, Schema
from rankd.features.times import format_time
from rankd.memory import release_memory
from rankd_training.config import Config
from rankd_training.evaluate.page import run_of, write_page
from rankd_training.evaluate.report import report, scored
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.data_parallel import is_first, joining
from rankd_training.fit.epochs import catch_up, fit
from rankd_training.fit.importance import importance
from rankd_training.io.columns import Index
from rankd_training.io.data_files import DataFiles, read_log
from rankd_training.io.output import check_output, score_columns
from rankd_training.online.candidates import LiveScores, lineage
from rankd_training.online.file_gate import HeldOutScores, judge_fit, measure_fit
from rankd_training.online.gate import Scores, Verdict
from rankd_training.online.loop import OnlineLoop
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.point_in_time import Times
from rankd_training.samples.predictions import write_predictions
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import check_versions, split, untested_labels

_STRAY = 7 * DAY  # after nearly all other rows


class FittedModel(NamedTuple):
    loop: OnlineLoop
    until: int  # the journal follows the files from here
    samples: Samples
    validation: Index
    metrics: dict[str, Any]
    verdict: Verdict  # from the files alone

    def verdict_as_it_is(self, live: Manifest) -> Verdict:
        """For a fit that has no journal to catch up on, and so must not end long before the live model does."""
        slack = max(HOUR, (self.until - int(self.samples.times[0])) // 100)
        if self.verdict.outcome == "published" and 0 < self.until < live.knows_until - slack:
            own, theirs = format_time(self.until), format_time(live.knows_until)
            return Verdict("rejected", f"its rows end at {own}, and the live model has learned until {theirs}")
        return self.verdict

    def forget(self, ids: NDArray[np.uint64]) -> None:
        assert self.loop.trainer is not None
        self.loop.trainer.table.forget(ids)

    def export(self, folder: Path, now: int, learned_until: int | None = None) -> Manifest:
        trainer = self.loop.trainer
        assert trainer is not None
        trainer.use(self.samples)
        facts = lineage(self.loop) | {"created_at": now, "metrics": self.metrics, "learned_until": learned_until}
        return write_bundle(trainer, self.validation, folder, facts).manifest


def fit_files(
    config: Config,
    name: str,
    progress: Progress,
    clock: Clock,
    live: Bundle | None = None,
    predictions: Path | None = None,
    sized: Callable[[Field], Field] | None = None,
    page: Path | None = None,
) -> FittedModel:
    """With `sized`, which gives a vector its length, a feature that the files lack is left to the journal."""
    with progress.bar("Reading"):
        log = read_log(config, lenient=bool(sized))
        assert log.events is not None
        if predictions:
            check_output(predictions, log.paths())
        fields = [sized(f) if sized and not any(log.has_column(f, log.events)) else f for f in config.fields]
        schema = model_schema(config, name, log.events.roles.columns, fields=fields)
        samples = build_samples(FileSource(log, lenient=bool(sized)), schema, config.negatives.count, clock())
        parts = split(samples)
        check_versions(log, schema, samples, parts.train)
        theirs = _live_heads(live, log, schema, samples, parts.test, clock())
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
    later = parts.later if is_first() else parts.later[:0]
    caught_up = catch_up(trainer, later, progress, live.manifest.knows_until if live else 0)
    until = _end_of(samples.times, clock()) if samples.timed else 0
    loop, verdict = (
        OnlineLoop.after_fit(trainer, parts.test),
        Verdict("published", "there was no live model to compare it with"),
    )
    loop.standing.file_fit = measure_fit(samples, parts.test, heads, until)
    if live:
        if (tested := np.isin(later, parts.test)).any():
            heads = caught_up[tested.repeat(samples.sizes[later])]
        verdict = judge_fit(loop.standing.file_fit, HeldOutScores(samples, parts.test, heads, *theirs), live.manifest)
        loop.standing.refit = True
    return FittedModel(loop, until, samples, parts.validation, metrics, verdict)


def _end_of(times: Times, now: int) -> int:
    """A few stray rows with late dates must not make an old export pass for a new one."""
    plausible = times[times <= min(now, np.quantile(times, 0.995, method="lower") + _STRAY)]
    return int(plausible.max()) if len(plausible) else now


def _live_heads(
    live: Bundle | None, log: DataFiles, schema: Schema, samples: Samples, test: Index, now: int
) -> list[Scores]:
    """With and without counters and histories; none if it cannot read these files."""

    @cache
    def samples_for(other: Schema) -> Samples:
        return build_samples(FileSource(log, lenient=True), other, log.config.negatives.count, now)

    try:
        found = [LiveScores(live, samples_for, schema)(samples, test, blind=blind) for blind in (False, True)]
    except RankdError:  # a column no longer has the type that the live model reads
        return []
    return [heads for heads in found if heads is not None]
