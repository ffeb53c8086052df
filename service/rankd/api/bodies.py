"""JSON in and out, and its description for OpenAPI.

Bodies go from bytes to a model in one pass. FastAPI's own way takes longer than scoring does.
"""

from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response

from rankd.api.problems import MEDIA_TYPE, Problem
from rankd.errors import InvalidRequest, TooLarge
from rankd.ranking.engine import Engine
from rankd.ranking.messages import validated

Body = TypeVar("Body", bound=BaseModel)
_REFERENCE = "#/components/schemas/{}"
_bodies: set[type[BaseModel]] = set()
_replies: set[type[msgspec.Struct]] = {Problem}
_encode = msgspec.json.Encoder().encode


def engine_of(request: Request) -> Engine:
    engine: Engine = request.scope["state"]["engine"]
    return engine


async def read(request: Request, body: type[Body]) -> Body:
    return validated(body.model_validate_json, await content(request))


async def content(request: Request) -> bytearray:
    limit = engine_of(request).settings.max_body_bytes
    declared = next((int(value) for name, value in request.scope["headers"] if name == b"content-length"), 0)
    data, more = bytearray(), True
    while more and max(declared, len(data)) <= limit:
        message = await request.receive()
        if message["type"] != "http.request":
            raise InvalidRequest("body", "the client left before it was complete")
        data += message.get("body", b"")
        more = message.get("more_body", False)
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
