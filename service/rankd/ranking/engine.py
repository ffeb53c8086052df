"""Ranking one request: fetch, encode, score, sort."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.clock import Clock, read_clock
from rankd.errors import RankdError, StoreUnavailable, TooLarge
from rankd.features.encoder import Encoded
from rankd.features.schema import MAX_HISTORY
from rankd.ranking.candidates import Candidates, distinct, look_up
from rankd.ranking.explain import Scoring, used
from rankd.ranking.live_counters import LiveCounters
from rankd.ranking.live_models import LiveModels
from rankd.ranking.messages import Explanation, Features, Ranking, RankRequest, Scored, keys_at, optional_key_at
from rankd.ranking.model import CHUNK, ServedList, ServedModel
from rankd.ranking.recorder import RankingLogger, check_candidates, check_features
from rankd.settings import Settings
from rankd.store import open_store
from rankd.store.counting import OnlineCounters
from rankd.store.journal import JournalEntry

log = logging.getLogger("rankd")

STORE_INTERVAL, WATCH_INTERVAL = 0.2, 0.5  # seconds
STAGES = "user", "items", "network"

Job = Callable[[], Awaitable[None]]


class Trace(NamedTuple):
    """What a ranking met, for metrics."""

    model: ServedModel
    user: Encoded  # [1, 1, …]
    items: Encoded  # [n, …]
    now: int
    heads: NDArray[np.float32]
    looked_up: int
    misses: int
    seconds: tuple[float, ...]  # in each of the STAGES


class Engine:
    """What the HTTP service and `rankd.Ranker` both run. It belongs to one event loop."""

    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self.settings, self.clock = settings, clock or read_clock(settings.clock)
        self.store = open_store(settings.store, self.clock, settings.journal_mb, settings.store_timeout_ms)
        self.counters = LiveCounters(OnlineCounters(self.store), settings.counter_cache_mb)
        self.models = LiveModels(settings, self.store, self.counters)
        self.recorder = RankingLogger(self.store)
        self.on_score: Callable[[Trace], None] = lambda trace: None
        self._one_large = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, jobs: Mapping[Job, float] = {}) -> None:
        """`jobs` are further ones to repeat, each with its pause."""
        await self.models.follow_feed()
        await self.models.refresh()
        pauses: list[tuple[Job, float]] = [(self.models.refresh, WATCH_INTERVAL), *jobs.items()]
        pauses += [(job, STORE_INTERVAL) for job in (self.models.follow_feed, self.count, self.recorder.flush)]
        self._tasks = [asyncio.create_task(_repeat(job, pause)) for job, pause in pauses]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.recorder.flush()
        await self.store.close()

    async def count(self) -> None:
        fields = {name for model in self.models.served.values() for name in model.schema.counter_fields}
        with suppress(StoreUnavailable):  # the feed reports it
            await self.counters.source.catch_up(fields, share=True)

    def check_size(self, candidates: int) -> None:
        if candidates > (limit := self.settings.max_candidates):
            raise TooLarge("candidates", f"{candidates} is over the limit of {limit} (RANKD_MAX_CANDIDATES)")

    async def rank(self, request: RankRequest) -> Ranking:
        """Large requests take turns, so that together they never have more than half of the worker."""
        self.check_size(len(request.candidates))
        if request.explain and min(len(request.candidates), request.top_k or CHUNK + 1) > CHUNK:
            raise TooLarge("explain", f"at most {CHUNK} items are explained; set top_k")
        check_features(request)
        if len(request.candidates) <= CHUNK:
            return await self._rank(request)
        async with self._one_large:
            return await self._rank(request)

    async def _rank(self, request: RankRequest) -> Ranking:
        user_key = optional_key_at("user_id", request.user_id)
        request_id = os.urandom(16).hex() if request.request_id is None else request.request_id
        request_key = optional_key_at("request_id", request_id)
        at, model = self.clock(), self.models.get(request.model, user_key or str(request_id))
        sent = request.history
        given = None if sent is None else keys_at("history", sent, max(0, len(sent) - MAX_HISTORY))[::-1]
        if model is None:
            await check_candidates(candidates := distinct(request.candidates))
            unranked = [Scored(id, None) for id in candidates.ids[: request.top_k]]
            served = ServedList(range(len(unranked)), candidates.keys[: len(unranked)], unranked, None)
            ranking = Ranking(request_id, None, None, ["model"], [], [], unranked)
        else:
            ranking, candidates, served = await self._score(request, request_id, model, user_key, given, at)
        entry = JournalEntry("ranking", at, user_key, request_key, timestamp=request.timestamp)
        self.recorder.add(entry, request, given, ranking, candidates, served)
        return ranking

    async def _score(
        self, request: RankRequest, id: str | int, model: ServedModel, key: str | None, given: list[str] | None, at: int
    ) -> tuple[Ranking, Candidates, ServedList]:
        start, now = perf_counter(), at if request.timestamp is None else request.timestamp
        profile, histories, times, failed = await self._user(model, key, given)
        inline = {"user": request.user or {}, "context": request.context or {}}
        user = model.user(values := model.user_values(key, profile, inline), inline)
        has_user = perf_counter()
        candidates, found = await look_up(request.candidates, model.items, list(chain.from_iterable(histories)))
        ranking = Ranking(id, model.name, model.bundle.version, [], *model.unmatched(inline, candidates), [])
        served = ServedList([], [], [], None)
        if count := len(candidates.keys):
            ends, states = pairwise(accumulate([0, count, *map(len, histories)])), None
            items, *entries = [found.encoded.at(slice(*span)) for span in ends] if histories else [found.encoded]
            if candidates.inline:
                await check_candidates(candidates)
                await model.override(items, candidates)
            if model.schema.counters:
                states, stale = await self.counters.states(found.counters[:count])
                failed |= stale
            inputs = model.inputs(user, items, entries, times, states, now)
            has_items = perf_counter()
            await asyncio.sleep(0)  # so that a group's networks run in a row, with their weights in the cache
            its_turn, heads = perf_counter(), await model.heads(inputs, count, sum(map(len, histories)))
            seconds = has_user - start, has_items - has_user, perf_counter() - its_turn
            await asyncio.sleep(0)
            self.on_score(Trace(model, user, items, now, heads, len(found.counters), found.misses, seconds))
            served = model.ranked(candidates, heads, request.top_k)
            ranking.items = served.items
            if request.explain:
                rows = model.bundle.encoder.item.rows_at(items, now)
                scored = Scoring(model, candidates, inputs, rows, states, next(iter(histories), []), now)
                explanations = await scored.explain(list(served.indices), self.store)
                for item, explanation in zip(served.items, explanations, strict=True):
                    item.explain = explanation
        if failed or found.failed:
            ranking.degraded.append("store")
        if self.models.lacks_data(model):
            ranking.degraded.append("data")
        if request.explain:
            past = {event: history[::-1] for event, history in zip(model.events, histories, strict=True)}
            encoder = model.bundle.encoder.user
            ranking.explain = Explanation(used(encoder, encoder.rows_at(user, now)[0, 0], values), past)
        return ranking, candidates, served

    async def _user(
        self, model: ServedModel, key: str | None, given: list[str] | None
    ) -> tuple[Features, list[list[str]], list[int] | None, bool]:
        """The profile, each history, the first one's times if the model reads them, and whether the store failed."""
        length, failed = model.schema.history_length, not self.models.store_answers
        profile: Features = {}
        histories: list[list[str]] = [[] for _ in model.events]
        times: list[int] | None = [] if model.schema.session_gap and given is None else None
        if key is not None and (model.reads_profile or len(histories) > (given is not None)):
            try:
                profile, histories = await self.store.user_with(key, model.events, length, times)
            except StoreUnavailable:
                failed = True
        if histories and given is not None:
            histories[0] = given[:length]
        return profile, histories, times, failed


async def _repeat(job: Job, interval: float) -> None:
    task = asyncio.current_task()
    while task and not task.cancelling():  # a library's time-out can swallow the cancellation itself
        await asyncio.sleep(interval)
        try:
            await job()
        except Exception as error:  # whatever happened once, the worker must keep following
            log.error("%s failed: %s", job.__name__, error, exc_info=not isinstance(error, RankdError | OSError))
