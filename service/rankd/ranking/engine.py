"""A worker's long-lived state, and the background jobs that keep it current. pipeline.py ranks each request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress

from rankd.clock import Clock, read_clock
from rankd.errors import RankdError, StoreUnavailable, TooLarge
from rankd.ranking.inline import check_user_sizes
from rankd.ranking.live_counters import LiveCounters
from rankd.ranking.live_models import LiveModels
from rankd.ranking.log import RankingLogger
from rankd.ranking.messages import Ranking, RankRequest
from rankd.ranking.model import CHUNK
from rankd.ranking.pipeline import run_pipeline
from rankd.ranking.trace import Trace
from rankd.settings import Settings
from rankd.store import open_store
from rankd.store.online_counters import OnlineCounters

log = logging.getLogger("rankd")

_STORE_INTERVAL = 0.2  # seconds between rounds of reading the feed, counting and logging
_REGISTRY_INTERVAL = 0.5  # seconds between looks for new model versions

Job = Callable[[], Awaitable[None]]


class Engine:
    """The feature store, live models, counters and ranking log that all of a worker's requests share.

    The HTTP service and `rankd.Ranker` each run one. It belongs to one event loop.
    """

    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self.settings = settings
        self.clock = clock or read_clock(settings.clock)
        self.store = open_store(settings.store, self.clock, settings.journal_mb, settings.store_timeout_ms)
        self.counters = LiveCounters(OnlineCounters(self.store), settings.counter_cache_mb)
        self.models = LiveModels(settings, self.store, self.counters)
        self.ranking_logger = RankingLogger(self.store)
        self.on_score: Callable[[Trace], None] = lambda trace: None  # the HTTP service counts its metrics here
        self._large_request = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, jobs: Mapping[Job, float] = {}) -> None:
        """Load the models and start the background jobs. `jobs` adds the caller's own, each with its interval."""
        await self.models.follow_feed()
        await self.models.refresh()
        schedule: list[tuple[Job, float]] = [
            (self.models.refresh, _REGISTRY_INTERVAL),
            *jobs.items(),
            (self.models.follow_feed, _STORE_INTERVAL),
            (self.count, _STORE_INTERVAL),
            (self.ranking_logger.flush, _STORE_INTERVAL),
        ]
        self._tasks = [asyncio.create_task(_repeat(job, interval)) for job, interval in schedule]

    async def close(self) -> None:
        """Stop the background jobs, journal the rankings that are still buffered, and close the store."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.ranking_logger.flush()
        await self.store.close()

    async def count(self) -> None:
        """Add the journal's new events to the counters that the served models read."""
        fields = {name for model in self.models.served.values() for name in model.schema.counter_fields}
        with suppress(StoreUnavailable):  # the job that follows the feed reports an outage
            await self.counters.source.catch_up(fields, share=True)

    def check_size(self, candidates: int) -> None:
        """Refuse a request with more candidates than the settings allow."""
        if candidates > (limit := self.settings.max_candidates):
            raise TooLarge("candidates", f"{candidates} is over the limit of {limit} (RANKD_MAX_CANDIDATES)")

    async def rank(self, request: RankRequest) -> Ranking:
        """Check a request against the size limits, and run the pipeline on it.

        Large requests take turns, so that together they never have more than half of the worker.
        """
        count = len(request.candidates)
        self.check_size(count)
        if request.explain and min(count, request.top_k or count) > CHUNK:
            raise TooLarge("explain", f"at most {CHUNK} items are explained; set top_k")
        check_user_sizes(request)
        async with self._large_request if count > CHUNK else nullcontext():
            return await run_pipeline(
                request,
                self.clock(),
                models=self.models,
                store=self.store,
                counters=self.counters,
                logger=self.ranking_logger,
                on_score=self.on_score,
            )


async def _repeat(job: Job, interval: float) -> None:
    """Run a job every `interval` seconds until this task is cancelled."""
    task = asyncio.current_task()
    while task and not task.cancelling():  # a library's time-out can swallow the cancellation itself
        await asyncio.sleep(interval)
        try:
            await job()
        except Exception as error:  # one failure must not stop the job for good
            log.error("%s failed: %s", job.__name__, error, exc_info=not isinstance(error, RankdError | OSError))
