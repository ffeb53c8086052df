"""Knowing a history entry under another identity: an export may lack its request id, or give it another time."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import batched

from rankd.store.backend import together
from rankd.store.feature_store import FeatureStore
from rankd.store.history import HistoryEntry

_AT_ONCE = 50  # users whose histories are read


async def not_stored(
    store: FeatureStore,
    clicks: Sequence[HistoryEntry],
    doubtful: Collection[HistoryEntry],
    window: int,
    before: float = float("inf"),
) -> list[HistoryEntry]:
    """The clicks, without those doubtful ones that the store holds. They must be all that their users have.

    A stored entry from `before` a moment stands for one click of its item and type, at most `window` away.
    """
    known, matched = {(click.user, click.type, click.entry) for click in clicks}, set[HistoryEntry]()
    asked: dict[str, list[HistoryEntry]] = defaultdict(list)
    for click in sorted(doubtful):
        asked[click.user].append(click)
    for users in batched(asked, _AT_ONCE, strict=False):
        for user, stored in zip(users, await together([store.backend.clicks(user) for user in users]), strict=True):
            same, others = {(entry.type, entry.entry) for entry in stored}, defaultdict(list)
            for entry in sorted(stored):
                if entry.timestamp < before and (user, entry.type, entry.entry) not in known:
                    others[entry.type, entry.item].append(entry.timestamp)
            for click in (click for click in asked[user] if (click.type, click.entry) not in same):
                times = others[click.type, click.item]
                if near := [at for at in times if abs(at - click.timestamp) <= window][:1]:
                    times.remove(near[0])
                    matched.add(click)
    return [click for click in clicks if click not in matched]
