"""The log step: record each served list in the journal, so that training sees what serving saw."""

import asyncio
import logging
from typing import Any

import msgspec

from rankd.errors import StoreUnavailable
from rankd.ranking.candidates import CandidateList
from rankd.ranking.inline import to_json
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import RANKINGS, JournalEntry, RankingLog

_MAX_LOGGED_FEATURE_BYTES = 1_000_000  # of all candidates' inline features in one ranking
_MAX_BUFFERED_BYTES = 64_000_000
_BYTES_PER_APPEND = 2_000_000


def log(candidates: CandidateList, logger: RankingLogger) -> CandidateList:
    """Queue the journal's entry for this ranking: who asked, what was served, and the request's inline values."""
    if logger.admit():
        logger.add(_journal_entry(candidates))
    return candidates


def _journal_entry(candidates: CandidateList) -> JournalEntry:
    request, model, served = candidates.request, candidates.model, candidates.served
    details = RankingLog(
        model=model.name if model else None,
        version=model.bundle.version if model else None,
        degraded=candidates.degraded,
        user=request.user or {},
        history=candidates.inline_history,
        candidates=_logged_features(candidates) if candidates.inline else {},
        named=request.model is not None,
        # An entry with a `user` and no `context` would be read as an old one, whose `user` holds the context too.
        context=(request.context or {}) if request.context or request.user else None,
    )
    packed_scores = None if served.scores is None else served.scores.astype("<f4", copy=False).tobytes()
    return JournalEntry(
        kind="ranking",
        at=candidates.received_at,
        user=candidates.user_key,
        request=candidates.request_key,
        items=served.keys,
        timestamp=request.timestamp,
        data=to_json(details).decode(),
        scores=packed_scores or None,
    )


def _logged_features(candidates: CandidateList) -> dict[str, Any]:
    """The served candidates' inline features, by key.

    If they are over the limit, only those at the top of the list are kept, since that is the part that gets shown.
    """
    kept = {}
    room = _MAX_LOGGED_FEATURE_BYTES
    for k in candidates.served.indices:
        if features := candidates.inline.get(k):
            encoded = to_json(features)
            room -= len(encoded)
            if room < 0:
                break
            kept[candidates.keys[k]] = msgspec.Raw(encoded)
    return kept


class RankingLogger:
    """Buffers the entries of served lists, and appends them to the journal in batches, off the request's path."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._waiting = bytearray()  # JSON lines
        self._dropped = 0
        self._writing = asyncio.Lock()

    def admit(self) -> bool:
        """Say whether the buffer has room for another entry. If it has none, that entry is counted as dropped."""
        full = len(self._waiting) > _MAX_BUFFERED_BYTES
        self._dropped += full
        return not full

    def add(self, entry: JournalEntry) -> None:
        self._waiting += to_json(entry)
        self._waiting += b"\n"

    async def flush(self) -> None:
        """Append the buffered entries to the journal.

        While the store does not answer, they stay in the buffer and are sent again. An entry that is written twice
        that way does no harm.
        """
        if self._waiting:
            # Closing the engine cancels this job. A write that is under way must still take its entries off the
            # buffer, or the last flush would repeat them.
            await asyncio.shield(self._write())

    async def _write(self) -> None:
        async with self._writing:
            left = len(self._waiting)
            while left > 0:
                end = self._waiting.index(b"\n", min(left, _BYTES_PER_APPEND) - 1) + 1
                try:
                    await self._store.backend.append(RANKINGS, bytes(memoryview(self._waiting)[:end]))
                except StoreUnavailable:
                    return
                del self._waiting[:end]
                left -= end
        if self._dropped:
            message = "%d rankings were not journalled while the store took no writes."
            logging.getLogger("rankd").warning(message, self._dropped)
            self._dropped = 0
