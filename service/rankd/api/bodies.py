"""JSON in and out, and its description for OpenAPI.

Bodies go from bytes to a model in one pass. FastAPI's own way takes longer than scoring does.
"""

import asyncio
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response

from rankd.api.problems import MEDIA_TYPE, Problem
from rankd.errors import InvalidRequest, Overloaded, TooLarge, TooSlow
from rankd.ranking.engine import Engine
from rankd.ranking.messages import validated

Body = TypeVar("Body", bound=BaseModel)
_SMALL = 65_536  # bytes; a connection's own buffers are as large
_REFERENCE = "#/components/schemas/{}"
_bodies: set[type[BaseModel]] = set()
_replies: set[type[msgspec.Struct]] = {Problem}
_encode = msgspec.json.Encoder().encode


def engine_of(request: Request) -> Engine:
    engine: Engine = request.scope["state"]["engine"]
    return engine


async def read(request: Request, body: type[Body]) -> Body:
    return validated(body.model_validate_json, await content(request))


class Room:
    """The memory that a worker's large bodies may take together, from their first byte until their request ends."""

    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, size: int) -> None:
        if size > self._left:
            raise Overloaded("The worker holds as many large bodies as it may.")
        self._left -= size
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: self._give_back(size))

    def _give_back(self, size: int) -> None:
        self._left += size


async def content(request: Request) -> bytearray:
    settings, room = engine_of(request).settings, request.scope["state"]["room"]
    declared = next((int(value) for name, value in request.scope["headers"] if name == b"content-length"), 0)
    data, more, limit = bytearray(), True, settings.max_body_bytes
    try:
        async with asyncio.timeout(settings.body_seconds):
            while more and max(declared, len(data)) <= limit:
                message = await request.receive()
                if message["type"] != "http.request":
                    raise InvalidRequest("body", "the client left before it was complete")
                if len(data) + len(part := message.get("body", b"")) > _SMALL:
                    room.take(len(part))
                data += part
                more = message.get("more_body", False)
    except TimeoutError:
        raise TooSlow("body", f"it did not arrive within {settings.body_seconds:g} s (RANKD_BODY_SECONDS)") from None
    if max(declared, len(data)) > limit:
        raise TooLarge("body", f"it is over the limit of {limit} bytes (RANKD_MAX_BODY_BYTES)")
    return data


def reply(result: msgspec.Struct) -> Response:
    return Response(_encode(result), media_type="application/json")


def documented(result: type[msgspec.Struct], body: type[BaseModel] | None = None) -> dict[str, Any]:
    """A route's `openapi_extra`."""

    def holding(kind: type, media_type: str = "application/json") -> dict[str, Any]:
        return {"content": {media_type: {"schema": {"$ref": _REFERENCE.format(kind.__name__)}}}}

    _replies.add(result)
    error = {"description": "A problem document", **holding(Problem, MEDIA_TYPE)}
    extra: dict[str, Any] = {"responses": {"200": holding(result), "default": error}}
    if body:
        _bodies.add(body)
        extra["requestBody"] = {"required": True, **holding(body)}
    return extra


def components() -> dict[str, Any]:
    """The schemas that `documented` has referred to."""
    _, bodies = models_json_schema(
        [(body, "validation") for body in _bodies], ref_template=_REFERENCE.format("{model}")
    )
    _, replies = msgspec.json.schema_components(_replies, ref_template=_REFERENCE.format("{name}"))
    return dict(sorted((bodies["$defs"] | replies).items()))
