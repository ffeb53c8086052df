"""`rankd compare`: models side by side on one split. It publishes nothing."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.clock import system_clock
from rankd.errors import RankdError, reason_of
from rankd.features.schema import Schema
from rankd_training.config import Config
from rankd_training.evaluate.charts import against_latency, drawn
from rankd_training.evaluate.lightgbm_reference import tree_scores
from rankd_training.evaluate.metrics import auc_interval
from rankd_training.evaluate.page import run_of, write_page
from rankd_training.evaluate.report import ModelResults, measure_head, report, scored
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.epochs import fit
from rankd_training.fit.importance import importance
from rankd_training.io.data_files import read_log
from rankd_training.io.output import check_output
from rankd_training.models import NETWORKS
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import DataSplit, split

Row = dict[str, Any]
_CANDIDATES = 100


def compare(
    config: Config,
    *,
    every_type: bool = False,
    plot: Path | None = None,
    page: Path | None = None,
    progress: Progress | None = None,
) -> list[Row]:
    """A row for each model, best first, and for LightGBM. One that failed has its `error`."""
    progress, now = progress or Progress(quiet=True), system_clock()
    check_output(plot, kind="plot")
    check_output(page, kind="page")
    runs: dict[str, ModelResults] = {}
    with progress.bar("Reading"):
        log = read_log(config)
        if log.events is None:
            raise config.error("data.events is needed to compare models.")
        facts, roles = FileSource(log), log.events.roles.columns

    @cache
    def prepared(schema: Schema) -> tuple[Samples, DataSplit]:
        return (samples := build_samples(facts, schema, config.negatives.count, now)), split(samples)

    def network(name: str) -> Row:
        samples, parts = prepared(schema := model_schema(config, name, roles))
        start = perf_counter()
        trainer, epochs = fit(samples, parts, schema, config.models[name], progress)
        found = {"seconds": perf_counter() - start} | _quality(samples, parts, heads := trainer.heads(parts.test))
        if page:
            results = report(samples, parts, heads), epochs, importance(trainer, parts.test)
            runs[name] = run_of(name, samples, scored(samples, samples.rows_of(parts.test), heads), *results)
        with TemporaryDirectory() as folder:
            write_bundle(
                trainer, parts.validation, Path(folder), {"created_at": now, "probabilities": True, "metrics": {}}
            )
            longest = parts.test[[np.argmax(samples.histories.lengths(parts.test))]]
            inputs = trainer.batches.inputs(longest, np.resize(samples.rows_of(parts.test), (1, _CANDIDATES)))
            times = repeat(partial((bundle := Bundle(Path(folder))).graph.heads, inputs), number=1, repeat=50)
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
        return found | {
            "bundle_mb": size / 1e6,
            "latency_ms": float(np.median(times)) * 1e3,
            "precision": bundle.precision,
        }

    def trees() -> Row:
        samples, parts = prepared(schema := model_schema(config, None, roles))
        start = perf_counter()
        return _quality(samples, parts, tree_scores(samples, parts, schema)[:, None]) | {
            "seconds": perf_counter() - start
        }

    def attempt(name: str, kind: str, work: Callable[[], Row]) -> Row:
        progress.say(f"{name}:")
        try:
            return {"model": name, "type": kind, "error": None} | work()
        except Exception as error:  # a user's own model can raise anything
            return {"model": name, "type": kind, "error": reason_of(error)}

    prepared(model_schema(config, None, roles))  # what is wrong with the files is wrong for all
    for kind in NETWORKS if every_type else ():
        if all(settings.type != kind for settings in config.models.values()):
            config.models.setdefault(kind, NETWORKS[kind].Config(type=kind))
    rows = [attempt(name, settings.type, partial(network, name)) for name, settings in config.models.items()]
    rows.append(reference := attempt("LightGBM", "lightgbm", trees))
    for row in rows:
        known = row.get("auc") is not None and (reference.get("auc") or 0) > 0.5
        row["rela_impr"] = (row["auc"] - 0.5) / (reference["auc"] - 0.5) - 1 if known else None
    rows.sort(key=lambda row: (-(row.get("auc") or 0), row.get("rmse") or np.inf))
    if plot:
        drawn(partial(against_latency, rows=rows), path=plot)
    if page:
        write_page(page, "rankd compare", [runs[row["model"]] for row in rows if row["model"] in runs], rows)
    return rows


def _quality(samples: Samples, parts: DataSplit, heads: NDArray[np.float32]) -> Row:
    """The main head's measures, and each further one's under `labels`."""
    found = []
    for k, head in enumerate(samples.heads[: heads.shape[1]]):
        rows = scored(samples, samples.rows_of(parts.test), heads, k)
        clusters = np.where(rows["user"] != 0, rows["user"], -1 - rows["request"])
        interval = (
            None if head.regression else auc_interval(rows["label"].to_numpy(), rows["score"].to_numpy(), clusters)
        )
        found.append((head.name, {**measure_head(samples, rows, k), "auc_interval": interval}))
    return found[0][1] | {"labels": dict(found[1:])}
