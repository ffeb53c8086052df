"""A worker's cache of the counters.

The store's feed of changes brings their new states, so a warm request never asks the store for them.
"""

import numpy as np

from rankd.errors import StoreUnavailable
from rankd.features.counters import EMPTY, WIDTH, Ids, States
from rankd.ranking.cache import LruCache
from rankd.store.feature_store import FeedChange
from rankd.store.online_counters import OnlineCounters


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
                with self.cache.fetching(wanted) as to_cache:
                    fetched = await self.source.read(wanted.view(np.uint64), quick=True)
                    to_cache.append(fetched)
                states[misses] = fetched[inverse]
            except StoreUnavailable:
                failed = True
        return states.reshape(*ids.shape, WIDTH), failed
