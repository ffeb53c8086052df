"""Users' behaviour histories. A user has one for each event type, and each lists items in the order of time.

Impressions have a shorter one, unless the config turns the user's own counters off.
"""

from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from rankd.clock import DAY
from rankd.features.schema import CLICK, IMPRESSION, MAX_HISTORY, MAX_IMPRESSION_AGE, MAX_IMPRESSIONS
from rankd.store.journal import JournalEntry

HISTORY_TTL = 180 * DAY  # a user's histories expire this long after their last entry, other than an impression
IMPRESSION_TTL = MAX_IMPRESSION_AGE + DAY  # impressions are kept this long; the spare day allows for senders' clocks
ITEM_END = "\x00"  # sorts before any character, so entries of one moment sort by item


class HistoryEntry(NamedTuple):
    """One item in a user's history, with the identity by which a retry of its event is recognised."""

    user: str
    timestamp: int
    entry: str  # the item, ITEM_END, and the identity as 16 hex digits
    type: str = CLICK

    @property
    def item(self) -> str:
        return self.entry[:-17]

    def to_journal(self, at: int) -> JournalEntry:
        """Return the journal entry for a history entry that was loaded or copied, and so has no event of its own."""
        type = None if self.type == CLICK else self.type  # an entry of type "click" would be counted again
        return JournalEntry("history", at, self.user, None, type, [self.item], self.timestamp, self.entry[-16:])


def history_limit(event_type: str) -> int:
    """Return how many of its newest entries a history of this type keeps."""
    return MAX_IMPRESSIONS if event_type == IMPRESSION else MAX_HISTORY


def history_entry(
    user: str, item: str, timestamp: int, request_id: str | None = None, event_id: str | None = None, type: str = CLICK
) -> HistoryEntry:
    """Make a history entry. It is identified by its item and by its event id, else its request, else its time."""
    identity = f"e{event_id}" if event_id else f"r{request_id}" if request_id else f"t{timestamp}"
    return HistoryEntry(user, timestamp, f"{item}{ITEM_END}{xxh3_64_hexdigest(identity.encode())}", type)


def items_of(entries: list[bytes]) -> list[str]:
    """Return the item of each stored entry."""
    return [entry[:-17].decode() for entry in entries]
