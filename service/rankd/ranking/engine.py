"""Ranking one request: fetch, encode, score, sort."""

import os
from typing import NamedTuple

import numpy as np

from rankd.clock import Clock, system_clock
from rankd.errors import StoreUnavailable, TooLarge
from rankd.features.encoder import Encoded
from rankd.features.ids import record_key
from rankd.ranking.live_models import LiveModels
from rankd.ranking.messages import Features, Id, Ranking, RankRequest, Scored, key_at, optional_key_at
from rankd.ranking.model import ServedModel
from rankd.settings import Settings
from rankd.store import open_store


class Candidates(NamedTuple):
    """A request's candidates, each once."""

    ids: list[Id]  # as they were sent
    keys: list[str]
    inline: list[tuple[int, int, Features]]  # index here, position in the request, features


class Engine:
    """What the HTTP service and `rankd.Ranker` both run. It belongs to one event loop."""

    def __init__(self, settings: Settings, clock: Clock = system_clock) -> None:
        self.settings, self.clock = settings, clock
        self.store = open_store(settings.store, clock)
        self.models = LiveModels(settings, self.store)

    async def start(self) -> None:
        await self.models.start()

    async def close(self) -> None:
        await self.models.stop()
        await self.store.close()

    def check_size(self, candidates: int) -> None:
        if candidates > (limit := self.settings.max_candidates):
            raise TooLarge("candidates", f"{candidates} is over the limit of {limit} (RANKD_MAX_CANDIDATES)")

    async def rank(self, request: RankRequest) -> Ranking:
        self.check_size(len(request.candidates))
        model = self.models.get(request.model)
        user_key = optional_key_at("user_id", request.user_id)
        candidates = _distinct(request, model)
        request_id = os.urandom(16).hex() if request.request_id is None else request.request_id
        if model is None:
            unranked = [Scored(id, None) for id in candidates.ids[: request.top_k]]
            return Ranking(request_id, None, None, ["model"], [], [], unranked)

        inline = {"user": request.user or {}, "context": request.context or {}}
        profile, history, degraded = await self._read_user(request, user_key, model)
        user = model.user(user_key, profile, inline)
        encoded, failed = await model.items(candidates.keys + history)
        count, ranked = len(candidates.keys), []
        if count:
            items, entries = (Encoded._make(a[part] for a in encoded) for part in (slice(count), slice(count, None)))
            model.override(items, candidates.inline)
            now = self.clock() if request.timestamp is None else request.timestamp
            scores = await model.scores(user, items, entries, now)
            order = np.argsort(-scores, kind="stable")[: request.top_k]
            ranked = list(map(Scored, map(candidates.ids.__getitem__, order.tolist()), scores[order].tolist()))
        ignored, missing = _unmatched(model, inline["user"] | inline["context"], candidates)
        stale = ["store"] if degraded or failed else []
        return Ranking(request_id, model.name, model.bundle.version, stale, ignored, missing, ranked)

    async def _read_user(
        self, request: RankRequest, key: str | None, model: ServedModel
    ) -> tuple[Features, list[str], bool]:
        """The profile, the history newest first, and whether the store did not answer."""
        length, given = model.schema.history_length, request.history
        profile: Features = {}
        history: list[str] = []
        failed = False
        if key is not None and (model.reads_profile or (length and given is None)):
            try:
                profile, history = await self.store.user(key, length if given is None else 0)
            except StoreUnavailable:
                failed = True
        if given is not None:
            history = [
                key_at(f"history[{k}]", given[k]) for k in reversed(range(len(given))[-length:] if length else ())
            ]
        return profile, history, failed


def _distinct(request: RankRequest, model: ServedModel | None) -> Candidates:
    sent = request.candidates
    types = set(map(type, sent))
    if model is not None and (types == {str} or types == {int}):
        ids: list[Id] = list(dict.fromkeys(sent))  # type: ignore[arg-type]
        keys: list[str] = ids if types == {str} else list(map(str, ids))  # type: ignore[assignment]
        if model.cache.holds(keys):  # then each is a valid id in its canonical spelling
            return Candidates(ids, keys, [])
    found: dict[str, Id] = {}
    inline = []
    for position, candidate in enumerate(sent):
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
