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
from rankd.errors import Overloaded, RankdError, StoreUnavailable, TooLarge
from rankd.features.encoder import Encoded
from rankd.features.ids import record_key
from rankd.features.schema import MAX_HISTORY
from rankd.ranking.explain import explain_items, used
from rankd.ranking.items import Items
from rankd.ranking.live_counters import LiveCounters
from rankd.ranking.live_models import LiveModels
from rankd.ranking.messages import Explanation, Features, Id, Ranking, RankRequest, Scored, key_at, optional_key_at
from rankd.ranking.model import CHUNK, ServedModel
from rankd.ranking.recorder import Recorder
from rankd.settings import Settings
from rankd.store import open_store
from rankd.store.counting import Counters
from rankd.store.journal import Inline

log = logging.getLogger("rankd")

STORE_INTERVAL, WATCH_INTERVAL = 0.2, 0.5  # seconds
STAGES = "user", "items", "network"
_MOST_LARGE = 16

Job = Callable[[], Awaitable[None]]


class Candidates(NamedTuple):
    """A request's candidates, each once."""

    ids: list[Id]  # as they were sent
    keys: list[str]
    inline: list[tuple[int, int, Features]]  # index here, position in the request, features


class Trace(NamedTuple):
    """What a ranking met, for metrics."""

    model: ServedModel
    user_rows: NDArray[np.int32]
    item_rows: NDArray[np.int32]
    heads: NDArray[np.float32]
    looked_up: int
    misses: int
    marks: list[float]  # the start, and the end of each of the STAGES


class Engine:
    """What the HTTP service and `rankd.Ranker` both run. It belongs to one event loop."""

    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self.settings, self.clock = settings, clock or read_clock(settings.clock)
        self.store = open_store(settings.store, self.clock, settings.journal_mb, settings.store_timeout_ms)
        self.counters = LiveCounters(Counters(self.store), settings.counter_cache_mb)
        self.models = LiveModels(settings, self.store, self.counters)
        self.recorder = Recorder(self.store)
        self.on_score: Callable[[Trace], None] = lambda trace: None
        self._one_large, self._large = asyncio.Lock(), 0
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
        if len(request.candidates) <= CHUNK:
            return await self._rank(request)
        if self._large >= _MOST_LARGE:
            raise Overloaded(f"{_MOST_LARGE} requests of over {CHUNK} candidates are in this worker already.")
        self._large += 1
        try:
            async with self._one_large:
                return await self._rank(request)
        finally:
            self._large -= 1

    async def _rank(self, request: RankRequest) -> Ranking:
        user_key = optional_key_at("user_id", request.user_id)
        request_id = os.urandom(16).hex() if request.request_id is None else request.request_id
        request_key = optional_key_at("request_id", request_id)
        at, model = self.clock(), self.models.get(request.model, user_key or str(request_id))
        given = None if request.history is None else _history(request.history)
        if model is None:
            candidates = _distinct(request)
            unranked = [Scored(id, None) for id in candidates.ids[: request.top_k]]
            ranking = Ranking(request_id, None, None, ["model"], [], [], unranked)
        else:
            ranking, candidates = await self._score(request, request_id, model, user_key, given, at)
        own = {candidates.keys[k]: features for k, _, features in candidates.inline}
        if own and len(ranking.items) < len(candidates.keys):  # what was not returned cannot be shown
            own = {key: own[key] for item in ranking.items if (key := record_key(item.id)) in own}
        user = (request.user or {}) | (request.context or {})
        inline = Inline(ranking.model, ranking.version, ranking.degraded, user, given, own)
        self.recorder.add(at, user_key, request_key, request.timestamp, inline)
        return ranking

    async def _score(
        self, request: RankRequest, id: str | int, model: ServedModel, key: str | None, given: list[str] | None, at: int
    ) -> tuple[Ranking, Candidates]:
        length, failed, marks = model.schema.history_length, not self.models.store_answers, [perf_counter()]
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
        inline = {"user": request.user or {}, "context": request.context or {}}
        user = model.user(values := model.user_values(key, profile, inline), inline)
        marks.append(perf_counter())
        candidates, found = await _look_up(request, model, list(chain.from_iterable(histories)))
        count, ranked, states, stale = len(candidates.keys), [], None, False
        if count:
            ends = pairwise(accumulate([0, count, *map(len, histories)]))
            items, *entries = (Encoded._make([a[start:end] for a in found.encoded]) for start, end in ends)
            if candidates.inline:
                model.override(items, candidates.inline)
            if model.schema.counters:
                states, stale = await self.counters.states(found.counters[:count])
            marks.append(perf_counter())
            now = at if request.timestamp is None else request.timestamp
            inputs = model.inputs(user, items, entries, times, states, now)
            scores = model.bundle.formula(heads := await model.heads(inputs, count))
            marks.append(perf_counter())
            self.on_score(Trace(model, user.rows[0], items.rows, heads, len(found.counters), found.misses, marks))
            order = (-scores).argsort(kind="stable")[: request.top_k]
            ranked = list(map(Scored, map(candidates.ids.__getitem__, order.tolist()), scores[order].tolist()))
            if model.head_names:
                for item, own in zip(ranked, heads[order].tolist(), strict=True):
                    item.scores = dict(zip(model.head_names, own, strict=True))
            if request.explain:
                records, counts = (
                    await self._records(model, candidates, order.tolist()),
                    None if states is None else states[order],
                )
                about = items.rows[order], records, counts, histories[0] if histories else [], now
                for item, explanation in zip(ranked, explain_items(model, inputs(order.tolist()), *about), strict=True):
                    item.explain = explanation
        ignored, missing = _unmatched(model, inline["user"] | inline["context"], candidates)
        degraded = ["store"] if failed or stale or found.failed else []
        ranking = Ranking(id, model.name, model.bundle.version, degraded, ignored, missing, ranked)
        if request.explain:
            past = {event: history[::-1] for event, history in zip(model.events, histories, strict=True)}
            ranking.explain = Explanation(used(model.bundle.encoder.user, user.rows[0, 0], values), past)
        return ranking, candidates

    async def _records(self, model: ServedModel, candidates: Candidates, chosen: list[int]) -> list[Features]:
        """The raw values of some candidates. The cache holds only encoded ones."""
        keys, own = [candidates.keys[k] for k in chosen], {k: features for k, _, features in candidates.inline}
        stored: list[Features] = [{}] * len(keys)
        with suppress(StoreUnavailable):
            stored = await self.store.items(keys, quick=True)
        names = [field.name for field in model.schema.side("item")]
        return [
            {name: record.get(name) for name in names} | {model.schema.item_id: key} | own.get(k, {})
            for k, key, record in zip(chosen, keys, stored, strict=True)
        ]


async def _repeat(job: Job, interval: float) -> None:
    task = asyncio.current_task()
    while task and not task.cancelling():  # a library's time-out can swallow the cancellation itself
        await asyncio.sleep(interval)
        try:
            await job()
        except Exception as error:  # whatever happened once, the worker must keep following
            log.error("%s failed: %s", job.__name__, error, exc_info=not isinstance(error, RankdError | OSError))


def _history(sent: list[Id]) -> list[str]:
    """Newest first."""
    return [key_at(f"history[{k}]", sent[k]) for k in reversed(range(len(sent))[-MAX_HISTORY:])]


async def _look_up(request: RankRequest, model: ServedModel, history: list[str]) -> tuple[Candidates, Items]:
    """The candidates, and their items followed by the history's."""
    types = set(map(type, request.candidates))
    if types == {str} or types == {int}:
        ids: list[Id] = list(dict.fromkeys(request.candidates))  # type: ignore[arg-type]
        keys: list[str] = ids if types == {str} else list(map(str, ids))  # type: ignore[assignment]
        if items := model.items.cached(keys + history):
            return Candidates(ids, keys, []), items
    candidates = _distinct(request)
    return candidates, await model.items.get(candidates.keys + history)


def _distinct(request: RankRequest) -> Candidates:
    found: dict[str, Id] = {}
    inline = []
    for position, candidate in enumerate(request.candidates):
        id, features = (
            (candidate["id"], candidate.get("features")) if isinstance(candidate, dict) else (candidate, None)
        )
        try:
            key = record_key(id)
        except ValueError:
            key = None
        if key is None:
            key = key_at(f"candidates[{position}]{'.id' * isinstance(candidate, dict)}", id)  # raises
        if key not in found:
            if features:
                inline.append((len(found), position, features))
            found[key] = id
    return Candidates(list(found.values()), list(found), inline)


def _unmatched(model: ServedModel, user_side: Features, candidates: Candidates) -> tuple[list[str], list[str]]:
    """The features that the model does not know, and the context and candidate fields that the request lacks."""
    ignored = user_side.keys() - model.user_names
    missing = [name for name in model.context_names if name not in user_side]
    for _, _, features in candidates.inline:
        ignored |= features.keys() - model.item_names
    for name in model.candidate_names:
        if sum(name in features for _, _, features in candidates.inline) < len(candidates.keys):
            missing.append(name)
    return sorted(ignored), missing
