"""A worker's copy of the counters. The feed brings their new states, so a warm request never asks for them."""

import numpy as np

from rankd.errors import StoreUnavailable
from rankd.features.counters import EMPTY, WIDTH, Ids, States
from rankd.ranking.cache import LruCache
from rankd.store.counting import OnlineCounters
from rankd.store.feature_store import FeedChange


class LiveCounters:
    def __init__(self, source: OnlineCounters, megabytes: float) -> None:
        self.source, self.cache = source, LruCache([EMPTY[None]], megabytes)

    def follow(self, change: FeedChange) -> None:
        self.cache.put(np.frombuffer(change.ids, np.int64), [np.frombuffer(change.states).reshape(-1, WIDTH)])

    async def states(self, ids: Ids) -> tuple[States, bool]:
        """For ids of any shape, and whether the store was needed and did not answer."""
        keys = ids.ravel().view(np.int64)
        held, slots = self.cache.find(keys)
        found, failed = self.cache.arrays[0].take(slots, 0), False
        if len(held) < len(keys):
            cached, found = found, np.tile(EMPTY, (len(keys), 1))
            found[held] = cached
            misses = np.delete(np.arange(len(keys)), held)
            wanted, which = np.unique(keys[misses], return_inverse=True)
            try:
                with self.cache.fetching(wanted) as fetched:
                    fetched.append(await self.source.read(wanted.view(np.uint64), quick=True))
                found[misses] = fetched[0][which]
            except StoreUnavailable:
                failed = True
        return found.reshape(*ids.shape, WIDTH), failed
