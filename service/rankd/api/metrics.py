"""Prometheus metrics of requests, model loads and the hourly loop.

Every label takes a bounded set of values, because a series can never be removed when there are several workers.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankd.ranking.messages import Ranking
from rankd.ranking.model import ServedModel
from rankd.registry.traffic_split import read_tally
from rankd.registry.training_status import OUTCOMES, read_training_status
from rankd.registry.versions import ModelRegistry

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)

REQUESTS = Counter("rankd_requests_total", "HTTP requests answered.", ["route", "status"])
LATENCY = Histogram("rankd_request_duration_seconds", "Time to answer an HTTP request.", ["route"], buckets=SECONDS)
CANDIDATES = Counter("rankd_candidates_total", "Candidates sent for ranking.", ["model"])
DEGRADED = Counter("rankd_degraded_total", "Rankings made without the store, its data or a model.", ["lacks"])
SHED = Counter("rankd_shed_total", "Rankings refused for overload.")
EVENTS = Counter("rankd_events_total", "Events received.", ["outcome"])
LOADS = Counter("rankd_model_loads_total", "Versions that a worker served or rejected.", ["model", "outcome"])
CREATED = Gauge(
    "rankd_model_created_timestamp_seconds",
    "When the oldest version that any worker serves was made.",
    ["model"],
    multiprocess_mode="livemin",
)

latencies: dict[str, list[float]] = defaultdict(list)  # by route, until `RankingMonitor` counts them

for _lacking in ("store", "model", "data"):
    DEGRADED.labels(_lacking)


@cache
def series(metric: Any, *labels: object) -> Any:
    """Return the metric's series for these labels. The library's own look-up costs more than the counting."""
    return metric.labels(*labels)


def count_ranking(ranking: Ranking, candidates: int) -> None:
    series(CANDIDATES, ranking.model or "").inc(candidates)
    for lacking in ranking.degraded:
        series(DEGRADED, lacking).inc()


def count_load(name: str, model: ServedModel | None) -> None:
    """Count a version that the worker now serves, or one that it rejected if `model` is None."""
    for outcome in ("served", "rejected"):  # Both start at 0, since an alert sees no increase in a series born at 1.
        LOADS.labels(name, outcome)
    LOADS.labels(name, "served" if model else "rejected").inc()
    if model:
        CREATED.labels(name).set(model.bundle.manifest.created_at / 1000)


class _TrainerCollector(Collector):
    """Reports what the trainer has left in the registry. The trainer has no port of its own to be scraped."""

    def __init__(self, models: ModelRegistry, now: int) -> None:
        self._models, self._now = models, now

    def collect(self) -> Iterable[Metric]:
        labels = ["model", "outcome"]
        periods = CounterMetricFamily(
            "rankd_training_periods", "Periods that the trainer has processed.", labels=labels
        )
        events = CounterMetricFamily(
            "rankd_training_events", "Items of events, by the outcome of their attribution.", labels=labels
        )
        last = GaugeMetricFamily(
            "rankd_training_last_outcome", "1 for the last period's outcome, else 0.", labels=labels
        )
        ran = GaugeMetricFamily("rankd_training_run_timestamp_seconds", "When the trainer last ran.", labels=["model"])
        lag = GaugeMetricFamily(
            "rankd_journal_lag_seconds", "Time since the last learned period ended.", labels=["model"]
        )
        calibration = GaugeMetricFamily(
            "rankd_calibration", "The live model's mean score over the mean label.", labels=["model"]
        )
        rates = GaugeMetricFamily(
            "rankd_click_rate", "Click rate since the traffic split changed.", labels=["model", "bound"]
        )
        for name, rate in read_tally(self._models).rates().items():
            for bound, value in zip(("mean", "low", "high"), (rate.rate, *rate.interval), strict=True):
                rates.add_metric([name, bound], value)
        found = read_training_status(self._models)
        lost = max((training.gaps for training in found.values()), default=0)
        gaps = CounterMetricFamily("rankd_journal_gaps", "Times that the trainer found entries dropped.", lost)
        for name, training in found.items():
            ran.add_metric([name], training.at / 1000)
            if training.learned_until:
                lag.add_metric([name], (self._now - training.learned_until) / 1000)
            if training.calibration is not None:
                calibration.add_metric([name], training.calibration)
            for outcome in OUTCOMES:
                periods.add_metric([name, outcome], training.periods.get(outcome, 0))
                last.add_metric([name, outcome], outcome == training.outcome)
            for outcome, count in training.events.items():
                events.add_metric([name, outcome], count)
        return periods, events, last, ran, gaps, lag, calibration, rates


def exposition(models: ModelRegistry, now: int) -> bytes:
    """Return the metrics of all workers and of the trainer, in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_TrainerCollector(models, now))
    if not (folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
        return generate_latest(REGISTRY) + generate_latest(registry)
    for file in Path(folder).glob("gauge_live*.db"):  # A killed worker cannot mark itself as dead.
        pid = int(file.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)
        except OSError:
            file.unlink(missing_ok=True)
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)


class MetricsMiddleware:
    """Middleware that counts and times every request under its route's template.

    It counts before the answer leaves, so whatever a client has got is counted, even if the worker is killed next.
    """

    def __init__(self, app: ASGIApp, route: str = "other") -> None:
        self._app, self._route = app, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, counted = perf_counter(), False

        def count(status: int) -> None:
            nonlocal counted
            route, counted = getattr(scope.get("route"), "path_format", self._route), True
            series(REQUESTS, route, status).inc()
            latencies[route].append(perf_counter() - start)

        def count_and_send(message: Message) -> Any:
            if not counted:
                count(message["status"])
            return send(message)

        try:
            await self._app(scope, receive, count_and_send)
        finally:
            if not counted:
                count(500)
