"""The route that receives events: POST /v1/events."""

from fastapi import APIRouter, Request, Response

from rankd.api.bodies import engine_of, read, reply
from rankd.api.metrics import EVENTS
from rankd.api.openapi import documented
from rankd.ingest.events import ingest_events
from rankd.ingest.messages import Events
from rankd.replies import EventsReceipt

router = APIRouter()


@router.post("/v1/events", openapi_extra=documented(EventsReceipt, Events))
async def add_events(request: Request) -> Response:
    """Journal impressions, clicks and other labels. If any event is invalid, none is stored."""
    body = await read(request, Events)
    engine = engine_of(request)
    schemas = [model.schema for model in engine.models.served.values()]
    receipt, future_dated = await ingest_events(engine.store, body.events, schemas)
    EVENTS.labels("stored").inc(receipt.stored)
    EVENTS.labels("duplicates").inc(receipt.duplicates)
    EVENTS.labels("ignored").inc(receipt.ignored)
    EVENTS.labels("future").inc(future_dated)
    return reply(receipt)
