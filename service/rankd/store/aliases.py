"""Aliases: the anonymous ids, such as cookies, that `identify` events have linked to a user.

The store remembers them so that deleting a user also deletes what they did before they signed in.
"""

from typing import TYPE_CHECKING

import msgspec

from rankd.store.backend import CompareAndSwap
from rankd.store.history import HISTORY_TTL
from rankd.store.journal import ITEMS, JournalEntry
from rankd.store.records import encode

if TYPE_CHECKING:
    from rankd.store.feature_store import FeatureStore

MAX_ALIASES = 200  # only a user's latest ones are remembered


def decode_aliases(raw: bytes | None) -> list[str]:
    """Decode a user's stored aliases, oldest first."""
    return msgspec.json.decode(raw or b"[]", type=list[str])


def alias_entry(user: str, alias: str, at: int) -> JournalEntry:
    """Return the journal entry for one link between a user and an anonymous id."""
    return JournalEntry("alias", at, user, type="identify", data=alias)


async def add_alias(store: FeatureStore, user: str, alias: str) -> None:
    """Make an anonymous id the user's latest alias. Nothing is journalled, since the `identify` event already is."""

    def step(old: bytes | None) -> tuple[CompareAndSwap, int]:
        others = [key for key in decode_aliases(old) if key != alias]
        return CompareAndSwap(user, ITEMS, old, encode([*others, alias][-MAX_ALIASES:]), ttl_ms=2 * HISTORY_TTL), 1

    await store.update("alias", {user: step})
