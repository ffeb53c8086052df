"""Metrics of scores, out-of-vocabulary (OOV) values, stage times and the store's health.

They are counted in batches off the request path, so they cost a request little.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Counter, Gauge, Histogram

from rankd.api.logs import log
from rankd.api.metrics import LATENCY, SECONDS, latencies, series
from rankd.errors import StoreUnavailable
from rankd.features.encoder import Encoded, Encoder
from rankd.ranking.engine import Engine
from rankd.ranking.trace import STAGES, Trace
from rankd.store.backend import BackendHealth
from rankd.store.backlog import journal_fill

_SCORES = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 3, 10, 30, 100, 1000)
_MOST_ROWS = 5000  # When more candidates than this wait to be counted, they are counted at once.

STAGE = Histogram("rankd_stage_duration_seconds", "Time in each stage of a ranking.", ["stage"], buckets=SECONDS)
SCORE = Histogram("rankd_score", "The main label's predictions for all candidates.", ["model"], buckets=_SCORES)
VALUES = Counter("rankd_values_total", "Feature values in rankings.", ["model", "side", "field"])
UNKNOWN = Counter(
    "rankd_unknown_values_total", "Values that the model has no embedding for.", ["model", "side", "field"]
)
LOOKUPS = Counter("rankd_item_cache_lookups_total", "Items asked of the cache.", ["outcome"])
EMPTIED = Counter("rankd_store_emptied_total", "Times that a worker found the store emptied.")
ANSWERS = Gauge("rankd_store_up", "1 if every worker can fully use the store.", ["store"], multiprocess_mode="livemin")
REFUSES_WRITES = Gauge("rankd_store_refuses_writes", "1 if the store answers only reads.", multiprocess_mode="livemax")
LACKS_DATA = Gauge("rankd_store_lacks_data", "1 if a model needs a load or a restore.", multiprocess_mode="livemax")
FILL = Gauge(
    "rankd_journal_fill_ratio",
    "How full the journal's fullest stream is, or Redis's memory if that is fuller.",
    multiprocess_mode="livemax",
)


class RankingMonitor:
    """Collects the traces of one worker's rankings, and turns them into metrics a few times a second."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rows = self._emptied = 0
        self._traces: list[Trace] = []
        self.queue_waits: list[float] = []
        self.health, self._fill = BackendHealth(), 0.0
        engine.on_score = self._add

    def _add(self, trace: Trace) -> None:
        self._traces.append(trace)
        self._rows += len(trace.items.rows)
        if self._rows > _MOST_ROWS:
            self._count_traces()

    async def update_metrics(self) -> None:
        """Count everything that has happened since the last call."""
        live = self._engine.models
        waits, self.queue_waits = self.queue_waits, []
        self._count_traces()
        _observe(STAGE.labels("queue"), SECONDS, np.array(waits))
        while latencies:
            route, seconds = latencies.popitem()
            _observe(LATENCY.labels(route), SECONDS, np.array(seconds))
        ANSWERS.labels("store").set(live.store_answers and not self.health.refusal)
        REFUSES_WRITES.set(live.store_answers and bool(self.health.refusal))
        FILL.set(max(self._fill, self.health.memory_fill or 0))
        ANSWERS.labels("models").set(live.models_answer)
        LACKS_DATA.set(live.lacks_data())
        EMPTIED.inc(live.emptied - self._emptied)
        self._emptied = live.emptied

    async def check_store_health(self) -> None:
        """Ask whether the store takes writes. A full or read-only one still answers reads, so rankings miss it."""
        with suppress(StoreUnavailable):  # `LiveModels.follow_feed` reports an outage.
            before, self.health = self.health, await self._engine.store.backend.health()
            if self.health.refusal and not before.refusal:
                log.error("The store refuses writes, which get 503s until that is mended: %s", self.health.refusal)
            elif before.refusal and not self.health.refusal:
                log.info("The store accepts writes again.")

    async def check_journal_fill(self) -> None:
        with suppress(StoreUnavailable):
            self._fill = await journal_fill(self._engine.store, self._engine.settings.journal_mb)

    def _count_traces(self) -> None:
        by_model, self._rows = defaultdict(list), 0
        for trace in self._traces:
            by_model[trace.model].append(trace)
        self._traces.clear()
        for model, traces in by_model.items():
            _, users, items, moments, heads, looked_up, misses, spent = zip(*traces, strict=True)
            for stage, seconds in zip(STAGES, np.array(spent).T, strict=True):
                _observe(STAGE.labels(stage), SECONDS, seconds)
            _observe(SCORE.labels(model.name), _SCORES, np.concatenate(heads)[:, 0])
            LOOKUPS.labels("hit").inc(sum(looked_up) - sum(misses))
            LOOKUPS.labels("miss").inc(sum(misses))
            for encoder, parts in ((model.bundle.encoder.user, users), (model.bundle.encoder.item, items)):
                for field, unknown, values in encoder.count_unknown(_rows(encoder, parts, moments)):
                    series(UNKNOWN, model.name, field.side, field.name).inc(unknown)
                    series(VALUES, model.name, field.side, field.name).inc(values)


def _rows(encoder: Encoder, parts: Sequence[Encoded], moments: Sequence[int]) -> NDArray[np.int32]:
    """Return the embedding rows [n, ·] of several rankings' users or items, with ages as of each ranking's time."""
    rows = np.concatenate([part.rows for part in parts])
    if parts[0].times.size:
        times = np.concatenate([part.times - now for part, now in zip(parts, moments, strict=True)])
        for column, ages in encoder.ages(times, 0):
            rows[..., column] = ages
    return rows[:, 0] if rows.ndim == 3 else rows


def _observe(histogram: Any, bounds: Sequence[float], values: NDArray[Any]) -> None:
    """Add many values to a histogram at once. The library's own `observe` takes one value at a time."""
    histogram._sum.inc(float(values.sum()))
    counts = np.diff(np.sort(values).searchsorted(bounds, "right"), prepend=0, append=len(values))
    for bucket, count in zip(histogram._buckets, counts.tolist(), strict=True):
        if count:
            bucket.inc(count)
