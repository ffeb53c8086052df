"""Ingesting a batch of events: validate all of them, write them, and report what became of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rankd.errors import InvalidRequest, TooLarge
from rankd.features.schema import Schema
from rankd.ingest.event_writer import unread_types, write_events
from rankd.ingest.messages import Event, ValidEvent
from rankd.replies import EventsReceipt
from rankd.slicing import yield_to_event_loop
from rankd.store.event_types import IDENTIFY
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import CLOCK_TOLERANCE, JournalEntry
from rankd.validation import key_at, keys_at, optional_key_at

MAX_EVENT_ITEMS = 10_000
MAX_BATCH_ITEMS = 200_000
_MAX_UNREAD_TYPES = 32  # in one receipt
_WORK_PER_SLICE = 2000  # other requests get a turn after this much validation, which is counted in items
_WORK_PER_EVENT = 3


class IngestedEvents(NamedTuple):
    """The receipt for the sender, and how many timestamps were so far ahead that the time of arrival replaced them."""

    receipt: EventsReceipt
    future_dated: int


async def ingest_events(store: FeatureStore, events: Sequence[Event], schemas: Iterable[Schema]) -> IngestedEvents:
    """Validate and store a batch of events. If any is invalid, raise `InvalidRequest` and store none.

    `schemas` are those of the served models. An event type that one of them reads is not reported as unread.
    """
    _check_sizes(events)
    valid, future_dated = await _validate_batch(events, store.clock())
    written = await write_events(store, valid)
    sent_types = dict.fromkeys(event.entry.type or "" for event in valid)
    unread = unread_types(store, sent_types, _types_read_by(schemas))
    receipt = EventsReceipt(written.stored, written.duplicates, written.deleted, unread[:_MAX_UNREAD_TYPES])
    return IngestedEvents(receipt, future_dated)


def _check_sizes(events: Sequence[Event]) -> None:
    sizes = [len(event.item_ids) if event.item_ids else 1 for event in events]
    if (largest := max(sizes, default=0)) > MAX_EVENT_ITEMS:
        problem = f"{largest} items are over the limit of {MAX_EVENT_ITEMS} for one event; send several events"
        raise TooLarge(f"events[{sizes.index(largest)}].item_ids", problem)
    if (total := sum(sizes)) > MAX_BATCH_ITEMS:
        problem = f"{total} items are over the limit of {MAX_BATCH_ITEMS} for one batch; send several batches"
        raise TooLarge("events", problem)


async def _validate_batch(events: Sequence[Event], now: int) -> tuple[list[ValidEvent], int]:
    """Return the validated events, and the number whose timestamp was too far ahead."""
    validated: list[ValidEvent] = []
    future_dated = work = 0
    for k, event in enumerate(events):
        try:
            valid = _validate(event, now)
        except InvalidRequest as error:
            raise InvalidRequest(f"events[{k}].{error.field}", error.message) from None
        validated.append(valid)
        future_dated += valid.refused_timestamp is not None
        work += _WORK_PER_EVENT + len(valid.entry.items)
        if work > _WORK_PER_SLICE:
            work = 0
            await yield_to_event_loop()
    return validated, future_dated


def _validate(event: Event, now: int) -> ValidEvent:
    """Check one event's ids, and make its journal entry."""
    event_type = event.type.strip().lower()
    event_id = optional_key_at("event_id", event.event_id)
    user = optional_key_at("user_id", event.user_id)
    anonymous_id = optional_key_at("anonymous_id", event.anonymous_id)
    request = optional_key_at("request_id", event.request_id)
    entry = JournalEntry(
        "event", now, user or anonymous_id, request, event_type, timestamp=event.timestamp, value=event.value
    )
    if event_type == IDENTIFY:
        entry.user = key_at("user_id", user)
        entry.data = key_at("anonymous_id", anonymous_id)
    else:
        entry.items, entry.positions = _distinct_items(event)
    if event.timestamp is not None and event.timestamp > now + CLOCK_TOLERANCE:
        # With this timestamp, the event would stay the newest entry of its user's history for ever.
        entry.timestamp = None
        if event_id is None and request is None:  # the timestamp was all that a retry could be recognised by
            event_id = f"{event.timestamp} {entry.items}"
        return ValidEvent(entry, event_id, event.timestamp)
    return ValidEvent(entry, event_id)


def _distinct_items(event: Event) -> tuple[list[str], list[int] | None]:
    """Return the event's item keys without repeats, and the first position of each if positions were sent."""
    if event.item_ids is None:
        keys = [key_at("item_id", event.item_id)]
    elif event.item_id is not None:
        raise InvalidRequest("item_id", "give either item_id or item_ids")
    else:
        keys = keys_at("item_ids", event.item_ids)
    items = list(dict.fromkeys(keys))
    if event.positions is None:
        return items, None
    if len(event.positions) != len(keys):
        raise InvalidRequest("positions", f"expected one for each of the {len(keys)} items")
    first_position = dict(zip(reversed(keys), reversed(event.positions), strict=True))
    return items, [first_position[item] for item in items]


def _types_read_by(schemas: Iterable[Schema]) -> set[str]:
    """Return the event types that the models read as histories, or predict with auxiliary heads."""
    types: set[str] = set()
    for schema in schemas:
        types.update(schema.history_events, (head.name for head in schema.heads[1:]))
    return types
