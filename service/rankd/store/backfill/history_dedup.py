"""Recognising history entries that the store already holds under another identity.

An export may lack an event's request id, or give the event another time, so its entry differs from the live one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import batched

from rankd.store.backend import gather_all
from rankd.store.feature_store import FeatureStore
from rankd.store.history import HistoryEntry

_CONCURRENT_USERS = 50


async def drop_stored_duplicates(
    store: FeatureStore,
    entries: Sequence[HistoryEntry],
    suspects: Collection[HistoryEntry],
    window: int,
    before: float = float("inf"),
) -> list[HistoryEntry]:
    """Return the entries without those `suspects` that the store holds under another identity.

    A stored entry matches at most one suspect, of the same user, item and type, and at most `window` milliseconds away.
    Only stored entries dated earlier than `before` can match. `entries` must hold all of its users' entries.
    """
    incoming = {(entry.user, entry.type, entry.entry) for entry in entries}
    by_user: dict[str, list[HistoryEntry]] = defaultdict(list)
    for suspect in sorted(suspects):
        by_user[suspect.user].append(suspect)
    duplicates: set[HistoryEntry] = set()
    for users in batched(by_user, _CONCURRENT_USERS, strict=False):
        histories = await gather_all([store.backend.read_history(user) for user in users])
        for user, stored in zip(users, histories, strict=True):
            # An entry that is stored under its own identity needs no match, because the backend deduplicates it.
            identities = {(entry.type, entry.entry) for entry in stored}
            unknown = [entry for entry in by_user[user] if (entry.type, entry.entry) not in identities]
            others = [e for e in stored if e.timestamp < before and (user, e.type, e.entry) not in incoming]
            duplicates.update(_match(unknown, others, window))
    return [entry for entry in entries if entry not in duplicates]


def _match(suspects: list[HistoryEntry], stored: list[HistoryEntry], window: int) -> Iterator[HistoryEntry]:
    """Yield each suspect that can be paired with a stored entry. It takes the earliest one that is still free."""
    free_times: dict[tuple[str, str], list[int]] = defaultdict(list)
    for entry in sorted(stored):
        free_times[entry.type, entry.item].append(entry.timestamp)
    for suspect in suspects:
        times = free_times[suspect.type, suspect.item]
        if near := [at for at in times if abs(at - suspect.timestamp) <= window]:
            times.remove(near[0])
            yield suspect
