"""The frequency cap: counters take only a user's first few events of one type on one item in a UTC day.

A worker decides when it receives an event, and notes the result in the journal's entry. So the online and the batch
counters always agree, and ingestion needs no further round trip. Each worker process has its own memory of the day.
"""

from rankd.clock import DAY
from rankd.store.event_types import IMPRESSION
from rankd.store.journal import JournalEntry

MOST_COUNTED = 5
_GENERATION = 100_000  # items, each of which takes about 100 bytes
_OWNER = 4  # what an owner costs, in items

type _Counted = dict[str, tuple[int, ...]]  # for each item, the identities of the events that count


class FrequencyCap:
    """It remembers the senders that were active lately, in two generations, so a busy one is never forgotten."""

    def __init__(self) -> None:
        self._young: dict[int, _Counted] = {}
        self._old: dict[int, _Counted] = {}
        self._size = 0

    def uncounted(self, entry: JournalEntry, role: str, identity: int) -> list[str] | None:
        """The entry's items that are over the cap. A retry has the same identity, and so uses up nothing."""
        owner: object = entry.user or (entry.request and (entry.request,))
        if owner is None:
            if role == IMPRESSION or entry.timestamp is not None:
                return None  # these may well be many visitors'
            owner = entry.at
        counted = self._of(hash((owner, role, entry.at // DAY)))
        self._size += len(entry.items)
        if counted.keys().isdisjoint(entry.items):
            counted.update(dict.fromkeys(entry.items, (identity,)))
            return None
        over = []
        for item in entry.items:
            if identity not in (earlier := counted.get(item, ())):
                if len(earlier) < MOST_COUNTED:
                    counted[item] = *earlier, identity
                else:
                    over.append(item)
        return over or None

    def _of(self, owner: int) -> _Counted:
        if self._size > _GENERATION:
            self._young, self._old, self._size = {}, self._young, 0
        if (counted := self._young.get(owner)) is None:
            counted = self._old.pop(owner, {})
            if len(counted) > _GENERATION // 2:  # a crawler must not outgrow the table; what it repeats is kept
                repeated = [(item, events) for item, events in counted.items() if len(events) > 1]
                counted = dict(repeated[: _GENERATION // 2])
            self._young[owner] = counted
            self._size += _OWNER + len(counted)
        return counted
