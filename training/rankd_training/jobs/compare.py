"""`rankd compare`: fit several models and a LightGBM baseline on one split of the files. It publishes nothing."""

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
from rankd.errors import describe_error
from rankd.features.schema import Schema
from rankd_training.config import Config
from rankd_training.evaluate.charts import plot_against_latency, render_chart
from rankd_training.evaluate.importance import permutation_importance
from rankd_training.evaluate.lightgbm_reference import lightgbm_scores
from rankd_training.evaluate.metrics import auc_interval, user_clusters
from rankd_training.evaluate.page import collect_results, write_page
from rankd_training.evaluate.report import ModelResults, measure_head, report, rows_with_scores
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.epochs import fit
from rankd_training.fit.trainer import Trainer
from rankd_training.io.output import check_output
from rankd_training.models import NETWORKS
from rankd_training.progress import Progress
from rankd_training.samples.data_files import read_log
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import DataSplit, split

Row = dict[str, Any]  # one model's line in the comparison
_TIMED_CANDIDATES = 100  # latency is measured on a request with so many


def compare(
    config: Config,
    *,
    every_type: bool = False,
    plot: Path | None = None,
    page: Path | None = None,
    progress: Progress | None = None,
) -> list[Row]:
    """Return a row for each model and for LightGBM, best first. A model that failed has an `error` in its row.

    With `every_type`, each built-in network that the config lacks is added with its default settings.
    """
    progress, now = progress or Progress(quiet=True), system_clock()
    check_output(plot, kind="plot")
    check_output(page, kind="page")
    with progress.bar("Reading"):
        log = read_log(config)
        if log.events is None:
            raise config.error("data.events is needed to compare models.")
        source, roles = FileSource(log), log.events.roles.columns
    page_results: dict[str, ModelResults] = {}

    @cache
    def samples_for(schema: Schema) -> tuple[Samples, DataSplit]:
        samples = build_samples(source, schema, config.negatives.count, now)
        return samples, split(samples)

    def fit_network(name: str) -> Row:
        schema = model_schema(config, name, roles)
        samples, parts = samples_for(schema)
        start = perf_counter()
        trainer, epochs = fit(samples, parts, schema, config.models[name], progress)
        seconds = perf_counter() - start
        heads = trainer.heads(parts.test)
        if page:
            importance = permutation_importance(trainer.batches, parts.test, trainer.predictor())
            test_rows = rows_with_scores(samples, samples.rows_of(parts.test), heads)
            page_results[name] = collect_results(
                name, samples, test_rows, report(samples, parts, heads), epochs, importance
            )
        return {"seconds": seconds} | _test_metrics(samples, parts, heads) | _serving_cost(trainer, parts, now)

    def fit_lightgbm() -> Row:
        schema = model_schema(config, None, roles)
        samples, parts = samples_for(schema)
        start = perf_counter()
        metrics = _test_metrics(samples, parts, lightgbm_scores(samples, parts, schema)[:, None])
        return metrics | {"seconds": perf_counter() - start}

    def attempt(name: str, kind: str, work: Callable[[], Row]) -> Row:
        progress.say(f"{name}:")
        try:
            return {"model": name, "type": kind, "error": None} | work()
        except Exception as error:  # a user's own model can raise anything
            return {"model": name, "type": kind, "error": describe_error(error)}

    samples_for(model_schema(config, None, roles))  # a fault in the files stops the command, and is no model's error
    if every_type:
        _add_missing_types(config)
    rows = [attempt(name, settings.type, partial(fit_network, name)) for name, settings in config.models.items()]
    baseline = attempt("LightGBM", "lightgbm", fit_lightgbm)
    rows.append(baseline)
    for row in rows:
        row["rela_impr"] = _relative_improvement(row.get("auc"), baseline.get("auc"))
    rows.sort(key=lambda row: (-(row.get("auc") or 0), row.get("rmse") or np.inf))
    if plot:
        render_chart(partial(plot_against_latency, rows=rows), path=plot)
    if page:
        best_first = [page_results[row["model"]] for row in rows if row["model"] in page_results]
        write_page(page, "rankd compare", best_first, rows)
    return rows


def _add_missing_types(config: Config) -> None:
    for kind, network in NETWORKS.items():
        if all(settings.type != kind for settings in config.models.values()):
            config.models.setdefault(kind, network.Config(type=kind))


def _relative_improvement(auc: float | None, baseline_auc: float | None) -> float | None:
    """Return RelaImpr: by what share a model's lead over chance exceeds the baseline's."""
    if auc is None or baseline_auc is None or baseline_auc <= 0.5:
        return None
    return (auc - 0.5) / (baseline_auc - 0.5) - 1


def _test_metrics(samples: Samples, parts: DataSplit, heads: NDArray[np.float32]) -> Row:
    """Return the main head's metrics on the test rows, with each auxiliary head's under `labels`."""
    metrics: list[tuple[str, Row]] = []
    for k, head in enumerate(samples.heads[: heads.shape[1]]):
        rows = rows_with_scores(samples, samples.rows_of(parts.test), heads, k)
        interval = None
        if not head.regression:
            interval = auc_interval(rows["label"].to_numpy(), rows["score"].to_numpy(), user_clusters(rows))
        metrics.append((head.name, {**measure_head(samples, rows, k), "auc_interval": interval}))
    (_, main), *auxiliary = metrics
    return main | {"labels": dict(auxiliary)}


def _serving_cost(trainer: Trainer, parts: DataSplit, now: int) -> Row:
    """Export the model to a temporary bundle, and measure its size and its latency for the longest test history."""
    samples = trainer.samples
    longest_history = parts.test[[np.argmax(samples.histories.lengths(parts.test))]]
    inputs = trainer.batches.inputs(longest_history, np.resize(samples.rows_of(parts.test), (1, _TIMED_CANDIDATES)))
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_bundle(trainer, parts.validation, folder, {"created_at": now, "probabilities": True, "metrics": {}})
        bundle = Bundle(folder)
        seconds = repeat(partial(bundle.graph.heads, inputs), number=1, repeat=50)
        size = sum(path.stat().st_size for path in folder.iterdir())
    return {"bundle_mb": size / 1e6, "latency_ms": float(np.median(seconds)) * 1e3, "precision": bundle.precision}
