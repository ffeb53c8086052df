"""Opening the feature store for one piece of work, as commands and the trainer do. Workers keep theirs open."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rankd.clock import Clock, system_clock
from rankd.settings import JOURNAL_MB
from rankd.store import open_store
from rankd.store.feature_store import FeatureStore


@asynccontextmanager
async def store_session(
    location: str, clock: Clock = system_clock, journal_mb: float = JOURNAL_MB, *, create: bool = True
) -> AsyncIterator[FeatureStore]:
    """Open the store as `open_store` does, and close it when the block ends."""
    store = open_store(location, clock, journal_mb, create=create)
    try:
        yield store
    finally:
        await store.close()
