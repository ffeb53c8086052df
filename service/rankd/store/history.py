"""A history entry: a click's user, time and item, and the identity by which a retry is known."""

from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from rankd.clock import DAY
from rankd.store.journal import Entry

HISTORY_LIFE = 180 * DAY  # a history is forgotten this long after its last entry came
ITEM_END = "\x00"  # sorts before any character, so entries of one moment sort by item


class Click(NamedTuple):
    user: str
    timestamp: int
    entry: str  # item, ITEM_END, 16 hex digits of identity

    def journalled(self, at: int) -> Entry:
        return Entry(
            "history", at, self.user, items=[self.entry[:-17]], timestamp=self.timestamp, data=self.entry[-16:]
        )


def click(user: str, item: str, timestamp: int, request_id: str | None = None, event_id: str | None = None) -> Click:
    """A click is known by its event id, else by its request and item, else by its user, item and time."""
    identity = f"e{event_id}" if event_id else f"r{request_id}" if request_id else f"t{timestamp}"
    return Click(user, timestamp, f"{item}{ITEM_END}{xxh3_64_hexdigest(identity.encode())}")


def items_of(entries: list[bytes]) -> list[str]:
    return [entry[:-17].decode() for entry in entries]
