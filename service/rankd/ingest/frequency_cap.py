"""The frequency cap: counters take only a user's first few events of one type on one item in a UTC day.

A worker applies the cap when it receives an event, and writes the result into the journal entry. The online and the
batch counters therefore always agree, and ingestion needs no further round trip. Each worker process keeps its own
tally for the day.
"""

from rankd.clock import DAY
from rankd.features.schema import IMPRESSION
from rankd.store.journal import JournalEntry

FREQUENCY_CAP = 5
_GENERATION_SIZE = 100_000  # in items, each of which takes about 100 bytes
_SENDER_SIZE = 4  # a sender takes as much memory as this many items

type _Tally = dict[str, tuple[int, ...]]  # for each item, the identities of the events that were counted


class FrequencyCap:
    """An approximate LRU table of what each recent sender has done today.

    The table has two generations. When the young one is full it becomes the old one, and the old one is dropped. A
    sender moves to the young one with each event, so a busy sender is never forgotten.
    """

    def __init__(self) -> None:
        self._young: dict[int, _Tally] = {}
        self._old: dict[int, _Tally] = {}
        self._young_size = 0

    def uncounted(self, entry: JournalEntry, role: str, identity: int) -> list[str] | None:
        """Tally an event, and return its items that are over the cap, or None if there are none.

        A retry has the same `identity` as the first attempt, so it is not tallied again.
        """
        # Without a user, the cap applies to the request, and without a request to the batch.
        sender: object = entry.user or (entry.request and (entry.request,))
        if sender is None:
            if role == IMPRESSION or entry.timestamp is not None:
                return None  # such events may well come from many visitors
            sender = entry.at
        tally = self._tally_of(hash((sender, role, entry.at // DAY)))
        self._young_size += len(entry.items)
        if tally.keys().isdisjoint(entry.items):
            tally.update(dict.fromkeys(entry.items, (identity,)))
            return None
        over_cap = []
        for item in entry.items:
            counted = tally.get(item, ())
            if identity not in counted:
                if len(counted) < FREQUENCY_CAP:
                    tally[item] = *counted, identity
                else:
                    over_cap.append(item)
        return over_cap or None

    def _tally_of(self, sender: int) -> _Tally:
        """Return a sender's tally, which is in the young generation from now on."""
        if self._young_size > _GENERATION_SIZE:
            self._old = self._young
            self._young = {}
            self._young_size = 0
        if (tally := self._young.get(sender)) is None:
            tally = self._old.pop(sender, {})
            if len(tally) > _GENERATION_SIZE // 2:
                # A crawler must not outgrow the table, so only the items that it has repeated are kept.
                repeated = [(item, counted) for item, counted in tally.items() if len(counted) > 1]
                tally = dict(repeated[: _GENERATION_SIZE // 2])
            self._young[sender] = tally
            self._young_size += _SENDER_SIZE + len(tally)
        return tally
