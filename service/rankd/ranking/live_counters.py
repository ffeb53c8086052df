"""A worker's cache of the counters.

The store's feed of changes brings their new states, so a warm request never asks the store for them.
"""

import numpy as np

from rankd.errors import StoreUnavailable
from rankd.features.counters import EMPTY, WIDTH, Ids, States
from rankd.ranking.cache import Keys, LruCache
from rankd.slicing import yield_to_event_loop
from rankd.store.feature_store import FeedChange
from rankd.store.online_counters import OnlineCounters

_COUNTERS_FETCHED_AT_ONCE = 600


class LiveCounters:
    """Counter states, read through an LRU cache that all of a worker's models share."""

    def __init__(self, source: OnlineCounters, megabytes: float) -> None:
        self.source = source
        self.cache = LruCache([EMPTY[None]], megabytes)

    def follow(self, change: FeedChange) -> None:
        """Cache the new states that a line of the feed brings."""
        self.cache.put(np.frombuffer(change.ids, np.int64), [np.frombuffer(change.states).reshape(-1, WIDTH)])

    async def states(self, ids: Ids) -> tuple[States, bool]:
        """Return the states [*ids.shape, WIDTH], and whether the store was needed and did not answer.

        If it did not, the counters that are not cached count as empty.
        """
        keys = ids.ravel().view(np.int64)
        hits, slots = self.cache.find(keys)
        states = cached = self.cache.arrays[0].take(slots, 0)
        failed = False
        if len(hits) < len(keys):
            states = np.tile(EMPTY, (len(keys), 1))
            states[hits] = cached
            misses = np.delete(np.arange(len(keys)), hits)
            wanted, inverse = np.unique(keys[misses], return_inverse=True)
            try:
                states[misses] = (await self._fetch_and_cache(wanted))[inverse]
            except StoreUnavailable:
                failed = True
        return states.reshape(*ids.shape, WIDTH), failed

    async def _fetch_and_cache(self, keys: Keys) -> States:
        """Read distinct counters in parts. Caching thousands at once in fresh memory would hold up other requests."""
        parts = []
        for start in range(0, len(keys), _COUNTERS_FETCHED_AT_ONCE):
            if start:
                await yield_to_event_loop()
            part = keys[start : start + _COUNTERS_FETCHED_AT_ONCE]
            with self.cache.fetching(part) as to_cache:
                parts.append(await self.source.read(part.view(np.uint64), quick=True))
                to_cache.append(parts[-1])
        return np.concatenate(parts)
