"""POST /v1/events."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, FiniteFloat

from rankd.api.bodies import engine_of, read, reply
from rankd.api.metrics import EVENTS
from rankd.api.openapi import documented
from rankd.clock import HOUR
from rankd.errors import InvalidRequest, TooLarge
from rankd.ranking.messages import STRICT, Id, Many, Moment, Name, key_at, keys_at, optional_key_at
from rankd.replies import EventsReceipt
from rankd.slicing import give_way
from rankd.store import events as stored
from rankd.store.journal import JournalEntry
from rankd.store.receiving import unread_types

router = APIRouter()

MAX_EVENT_ITEMS, MAX_BATCH_ITEMS = 10_000, 200_000
_MOST_NAMED = 32  # unread types in one reply
_SLICE = 2000  # events and items that are checked before other requests get a turn


class Event(BaseModel):
    model_config = STRICT

    type: Annotated[str, Field(min_length=1, max_length=64)]
    user_id: Id | None = None
    item_id: Id | None = None
    item_ids: Many[Id] | None = None
    positions: Many[Annotated[int, Field(ge=0, lt=2**31)]] | None = None
    anonymous_id: Id | None = None
    request_id: Name | None = None
    event_id: Name | None = None
    timestamp: Moment | None = None
    value: FiniteFloat | None = None


class Events(BaseModel):
    model_config = STRICT

    events: Many[Event]


@router.post("/v1/events", openapi_extra=documented(EventsReceipt, Events))
async def add_events(request: Request) -> Response:
    """Journal impressions, clicks and other labels. If any event is invalid, none is stored."""
    sent, engine = (await read(request, Events)).events, engine_of(request)
    now, events, future, work = engine.clock(), [], 0, 0
    _check_sizes(sent)
    for k, event in enumerate(sent):
        try:
            events.append(_checked(event, now))
        except InvalidRequest as error:
            raise InvalidRequest(f"events[{k}].{error.field}", error.message) from None
        future += event.timestamp is not None and event.timestamp > now + HOUR
        if (work := work + 3 + len(events[-1].entry.items)) > _SLICE:
            work = 0
            await give_way()
    added = await engine.store.add_events(events)
    for outcome, count in zip(("stored", "duplicates", "ignored", "future"), (*added, future), strict=True):
        EVENTS.labels(outcome).inc(count)
    schemas = [model.schema for model in engine.models.served.values()]
    served = {name for schema in schemas for name in (*schema.history_events, *(h.name for h in schema.heads[1:]))}
    unread = unread_types(engine.store, dict.fromkeys(event.entry.type or "" for event in events), served)
    return reply(EventsReceipt(*added, unread[:_MOST_NAMED]))


def _check_sizes(sent: list[Event]) -> None:
    sizes = [len(event.item_ids) if event.item_ids else 1 for event in sent]
    if (most := max(sizes, default=0)) > MAX_EVENT_ITEMS:
        problem = f"{most} items are over the limit of {MAX_EVENT_ITEMS} for one event; send several events"
        raise TooLarge(f"events[{sizes.index(most)}].item_ids", problem)
    if (total := sum(sizes)) > MAX_BATCH_ITEMS:
        problem = f"{total} items are over the limit of {MAX_BATCH_ITEMS} for one batch; send several batches"
        raise TooLarge("events", problem)


def _checked(event: Event, now: int) -> stored.ValidEvent:
    kind, id = event.type.strip().lower(), optional_key_at("event_id", event.event_id)
    user, anonymous = optional_key_at("user_id", event.user_id), optional_key_at("anonymous_id", event.anonymous_id)
    request = optional_key_at("request_id", event.request_id)
    entry = JournalEntry("event", now, user or anonymous, request, kind, timestamp=event.timestamp, value=event.value)
    if kind == "identify":
        entry.user, entry.data = key_at("user_id", user), key_at("anonymous_id", anonymous)
    else:
        entry.items, entry.positions = _items(event)
    if event.timestamp is not None and event.timestamp > now + HOUR:
        # From a clock that is far ahead, it would stay the newest entry of a history for ever.
        entry.timestamp = None
        id = id or (None if request else f"{event.timestamp} {entry.items}")
        return stored.ValidEvent(entry, id, event.timestamp)
    return stored.ValidEvent(entry, id)


def _items(event: Event) -> tuple[list[str], list[int] | None]:
    """Each item once, and its position."""
    if event.item_ids is None:
        keys = [key_at("item_id", event.item_id)]
    elif event.item_id is not None:
        raise InvalidRequest("item_id", "give either item_id or item_ids")
    else:
        keys = keys_at("item_ids", event.item_ids)
    if event.positions is None:
        return list(dict.fromkeys(keys)), None
    if len(event.positions) != len(keys):
        raise InvalidRequest("positions", f"expected one for each of the {len(keys)} items")
    first = dict(zip(reversed(keys), reversed(event.positions), strict=True))
    return (items := list(dict.fromkeys(keys))), [first[item] for item in items]
