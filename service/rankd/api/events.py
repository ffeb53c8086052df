"""POST /v1/events."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from rankd.api.bodies import documented, engine_of, read, reply
from rankd.api.metrics import EVENTS
from rankd.clock import HOUR
from rankd.ranking.messages import STRICT, Id, Many, Moment, Name, key_at, optional_key_at
from rankd.store.history import Click, click

router = APIRouter()


class Event(BaseModel):
    model_config = STRICT

    type: Annotated[str, Field(min_length=1, max_length=64)]
    user_id: Id | None = None
    item_id: Id | None = None
    item_ids: Many[Id] | None = None
    positions: Many[int] | None = None
    anonymous_id: Id | None = None
    request_id: Name | None = None
    event_id: Name | None = None
    timestamp: Moment | None = None
    value: float | None = None


class Events(BaseModel):
    model_config = STRICT

    events: Many[Event]


class EventsReceipt(msgspec.Struct):
    stored: int
    duplicates: int
    ignored: Annotated[int, msgspec.Meta(description="Events that are not a click by a user with an id.")]


@router.post("/v1/events", openapi_extra=documented(EventsReceipt, Events))
async def add_events(request: Request) -> Response:
    """Add clicks to their users' histories. If any event is invalid, none is stored."""
    events, engine = (await read(request, Events)).events, engine_of(request)
    clicks = _clicks(events, engine.clock())
    stored = await engine.store.add_clicks(clicks)
    receipt = EventsReceipt(stored, len(clicks) - stored, len(events) - len(clicks))
    for outcome, count in msgspec.structs.asdict(receipt).items():
        EVENTS.labels(outcome).inc(count)
    return reply(receipt)


def _clicks(events: list[Event], now: int) -> list[Click]:
    clicks = []
    for k, event in enumerate(events):
        if event.type != "click":
            continue
        item = key_at(f"events[{k}].item_id", event.item_id)
        if (user := optional_key_at(f"events[{k}].user_id", event.user_id)) is not None:
            at = now if event.timestamp is None else event.timestamp
            request = optional_key_at(f"events[{k}].request_id", event.request_id)
            entry = click(user, item, at, request, optional_key_at(f"events[{k}].event_id", event.event_id))
            # From a clock that is far ahead, it would stay the newest entry for ever.
            clicks.append(entry if at <= now + HOUR else entry._replace(timestamp=now))
    return clicks
