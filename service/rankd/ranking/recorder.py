"""Records of rankings on their way to the journal, in batches off the request path."""

import logging

import msgspec

from rankd.errors import StoreUnavailable
from rankd.store.contract import Store
from rankd.store.journal import RANKINGS, Entry, Inline, encode_line

log = logging.getLogger("rankd")

_MOST_WAITING = 32_000_000  # bytes
_encode = msgspec.json.Encoder(enc_hook=str).encode  # a Python caller's values can be of any type


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store, self._waiting, self._dropped = store, bytearray(), 0

    def add(self, at: int, user: str | None, request: str | None, timestamp: int | None, inline: Inline) -> None:
        if len(self._waiting) > _MOST_WAITING:
            self._dropped += 1
        else:
            entry = Entry("ranking", at, user, request, timestamp=timestamp, data=_encode(inline).decode())
            self._waiting += encode_line(entry)

    async def flush(self) -> None:
        """While the store does not answer, records wait. One that is written twice does no harm."""
        if lines := bytes(self._waiting):
            try:
                await self._store.backend.append(RANKINGS, lines)
            except StoreUnavailable:
                return
            del self._waiting[: len(lines)]
        if self._dropped:
            log.warning("%d rankings were not journalled while the store was away.", self._dropped)
            self._dropped = 0
