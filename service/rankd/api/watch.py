"""Metrics of what rankings meet. They are counted in batches off the request path, and so cost a request little."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Counter, Gauge, Histogram

from rankd.api.metrics import LATENCY, SECONDS, child, latencies
from rankd.errors import StoreUnavailable
from rankd.ranking.engine import STAGES, Engine, Trace
from rankd.store.journal import STREAMS, stream_bytes

_SCORES = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 3, 10, 30, 100, 1000)
_MOST_ROWS = 5000  # that wait to be counted

STAGE = Histogram("rankd_stage_duration_seconds", "Time in each stage of a ranking.", ["stage"], buckets=SECONDS)
SCORE = Histogram("rankd_score", "The main label's predictions for all candidates.", ["model"], buckets=_SCORES)
VALUES = Counter("rankd_values_total", "Feature values in rankings.", ["model", "side", "field"])
UNKNOWN = Counter("rankd_unknown_values_total", "Those that the model has no row for.", ["model", "side", "field"])
LOOKUPS = Counter("rankd_item_cache_lookups_total", "Items asked of the cache.", ["outcome"])
EMPTIED = Counter("rankd_store_emptied_total", "Times that a worker found the store emptied.")
ANSWERS = Gauge("rankd_store_up", "1 if every worker can reach it.", ["store"], multiprocess_mode="livemin")
FILL = Gauge("rankd_journal_fill_ratio", "How full the journal's fullest stream is.", multiprocess_mode="livemax")


class Watch:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._rows, self._emptied = engine, 0, 0
        self._traces: list[Trace] = []
        self.waits: list[float] = []
        engine.on_score = self._add

    def _add(self, trace: Trace) -> None:
        self._traces.append(trace)
        self._rows += len(trace.item_rows)
        if self._rows > _MOST_ROWS:
            self._count_traces()

    async def count(self) -> None:
        live, waits, self.waits = self._engine.models, self.waits, []
        self._count_traces()
        _observe(STAGE.labels("queue"), SECONDS, np.array(waits))
        while latencies:
            route, seconds = latencies.popitem()
            _observe(LATENCY.labels(route), SECONDS, np.array(seconds))
        ANSWERS.labels("store").set(live.store_answers)
        ANSWERS.labels("models").set(live.models_answer)
        EMPTIED.inc(live.emptied - self._emptied)
        self._emptied = live.emptied

    async def look_at_journal(self) -> None:
        with suppress(StoreUnavailable):
            _, chunks = await self._engine.store.backend.chunks(dict.fromkeys(STREAMS, 0), 1)
            limit = self._engine.settings.journal_mb
            FILL.set(max((chunk.end - chunk.start) / stream_bytes(stream, limit) for stream, chunk in chunks.items()))

    def _count_traces(self) -> None:
        by_model, self._rows = defaultdict(list), 0
        for trace in self._traces:
            by_model[trace.model].append(trace)
        self._traces.clear()
        for model, traces in by_model.items():
            _, users, items, heads, looked_up, misses, spent = zip(*traces, strict=True)
            for stage, seconds in zip(STAGES, np.array(spent).T, strict=True):
                _observe(STAGE.labels(stage), SECONDS, seconds)
            _observe(SCORE.labels(model.name), _SCORES, np.concatenate(heads)[:, 0])
            LOOKUPS.labels("hit").inc(sum(looked_up) - sum(misses))
            LOOKUPS.labels("miss").inc(sum(misses))
            for encoder, rows in ((model.bundle.encoder.user, users), (model.bundle.encoder.item, items)):
                for field, unknown, values in encoder.count_unknown(np.concatenate(rows)):
                    child(UNKNOWN, model.name, field.side, field.name).inc(unknown)
                    child(VALUES, model.name, field.side, field.name).inc(values)


def _observe(histogram: Any, bounds: Sequence[float], values: NDArray[Any]) -> None:
    """The library's own `observe` takes one value at a time."""
    histogram._sum.inc(float(values.sum()))
    counts = np.diff(np.sort(values).searchsorted(bounds, "right"), prepend=0, append=len(values))
    for bucket, count in zip(histogram._buckets, counts.tolist(), strict=True):
        if count:
            bucket.inc(count)
