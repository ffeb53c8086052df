"""A history entry: an event's user, time, item and type, and the identity by which a retry is known."""

from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from rankd.clock import DAY
from rankd.features.schema import CLICK
from rankd.store.journal import JournalEntry

HISTORY_LIFE = 180 * DAY  # a user's histories are forgotten this long after their last entry came
ITEM_END = "\x00"  # sorts before any character, so entries of one moment sort by item
NOT_KEPT = "impression", "identify"  # every other type of event has a history


class HistoryEntry(NamedTuple):
    user: str
    timestamp: int
    entry: str  # item, ITEM_END, 16 hex digits of identity
    type: str = CLICK

    @property
    def item(self) -> str:
        return self.entry[:-17]

    def journalled(self, at: int) -> JournalEntry:
        kind = None if self.type == CLICK else self.type  # an entry of type "click" would be counted again
        return JournalEntry("history", at, self.user, None, kind, [self.item], self.timestamp, self.entry[-16:])


def click(
    user: str, item: str, timestamp: int, request_id: str | None = None, event_id: str | None = None, type: str = CLICK
) -> HistoryEntry:
    """An entry is known by its event id, else by its request and item, else by its user, item and time."""
    identity = f"e{event_id}" if event_id else f"r{request_id}" if request_id else f"t{timestamp}"
    return HistoryEntry(user, timestamp, f"{item}{ITEM_END}{xxh3_64_hexdigest(identity.encode())}", type)


def items_of(entries: list[bytes]) -> list[str]:
    return [entry[:-17].decode() for entry in entries]
