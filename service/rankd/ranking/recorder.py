"""Served lists on their way to the journal, in batches off the request path."""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec

from rankd.errors import StoreUnavailable, TooLarge
from rankd.ranking.candidates import Candidates
from rankd.ranking.messages import Ranking, RankRequest
from rankd.ranking.model import ServedList
from rankd.slicing import give_way
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import RANKINGS, JournalEntry, RankingLog

log = logging.getLogger("rankd")

_MOST_INLINE = 65_536  # bytes of JSON in a request's `user`, in its `context`, and in each candidate's `features`
_MOST_JOURNALLED = 1_000_000  # bytes of candidates' features for one ranking
_MEASURED_AT_ONCE = 512  # candidates
_MOST_WAITING, _MOST_APPENDED = 64_000_000, 2_000_000  # bytes
_encoder = msgspec.json.Encoder(enc_hook=str)  # a Python caller's values can be of any type


def check_features(request: RankRequest) -> None:
    """Refuse inline values that are over their limit."""
    for side, features in (("user", request.user), ("context", request.context)):
        if features:
            check_inline(side, len(_encoder.encode(features)))


async def check_candidates(candidates: Candidates) -> None:
    """The same for each candidate. They are measured in runs, and one by one only where a run is over the limit."""
    features, indices = list(candidates.inline.values()), list(candidates.inline)
    for start in range(0, len(features), _MEASURED_AT_ONCE):
        if start:
            await give_way()
        if len(_encoder.encode(run := features[start : start + _MEASURED_AT_ONCE])) > _MOST_INLINE:
            for k, own in enumerate(run, start):
                check_inline(f"candidates[{candidates.positions[indices[k]]}].features", len(_encoder.encode(own)))


def check_inline(field: str, size: int) -> None:
    """Inline values go to the journal whole, so that training sees what serving saw. That needs a limit."""
    if size > _MOST_INLINE:
        raise TooLarge(field, f"its {size} bytes are over the limit of {_MOST_INLINE}; send only what a model may read")


def _best_within_limit(candidates: Candidates, returned: Sequence[int]) -> dict[str, Any]:
    """The inline features to journal. Over the limit they are those of the head of the list, which is what is shown."""
    kept, room = {}, _MOST_JOURNALLED
    for k in returned if candidates.inline else ():
        if features := candidates.inline.get(k):
            if (room := room - len(encoded := _encoder.encode(features))) < 0:
                break
            kept[candidates.keys[k]] = msgspec.Raw(encoded)
    return kept


class RankingLogger:
    def __init__(self, store: FeatureStore) -> None:
        self._store, self._waiting, self._dropped = store, bytearray(), 0

    def add(
        self,
        entry: JournalEntry,
        request: RankRequest,
        history: list[str] | None,
        ranking: Ranking,
        candidates: Candidates,
        served: ServedList,
    ) -> None:
        """`entry` says who asked and when. This adds the list that was served, and the request's own values."""
        if len(self._waiting) > _MOST_WAITING:
            self._dropped += 1
            return
        own = _best_within_limit(candidates, served.indices)
        inline = RankingLog(ranking.model, ranking.version, ranking.degraded, request.user or {}, history, own)
        inline.named = request.model is not None
        if request.context or request.user:
            inline.context = request.context or {}
        entry.items, entry.scores, entry.data = served.keys, served.scores, _encoder.encode(inline).decode()
        self._waiting += _encoder.encode(entry)
        self._waiting += b"\n"

    async def flush(self) -> None:
        """While the store does not answer, records wait. One that is written twice does no harm."""
        left = len(self._waiting)
        while left > 0:
            end = self._waiting.index(b"\n", min(left, _MOST_APPENDED) - 1) + 1
            try:
                await self._store.backend.append(RANKINGS, bytes(memoryview(self._waiting)[:end]))
            except StoreUnavailable:
                return
            del self._waiting[:end]
            left -= end
        if self._dropped:
            log.warning("%d rankings were not journalled while the store took no writes.", self._dropped)
            self._dropped = 0
