"""The OpenAPI description of the routes. They read and write their own JSON, so FastAPI cannot infer it."""

from typing import Any

import msgspec
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from rankd.api.problems import MEDIA_TYPE, Problem

_REFERENCE = "#/components/schemas/{}"
_bodies: set[type[BaseModel]] = set()
_replies: set[type[msgspec.Struct]] = {Problem}


def documented(result: type[msgspec.Struct], body: type[BaseModel] | None = None) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that takes this body and replies with this result."""
    _replies.add(result)
    error = {"description": "A problem document", **_content(Problem, MEDIA_TYPE)}
    extra: dict[str, Any] = {"responses": {"200": _content(result), "default": error}}
    if body:
        _bodies.add(body)
        extra["requestBody"] = {"required": True, **_content(body)}
    return extra


def _content(kind: type, media_type: str = "application/json") -> dict[str, Any]:
    return {"content": {media_type: {"schema": {"$ref": _REFERENCE.format(kind.__name__)}}}}


def components() -> dict[str, Any]:
    """Return the JSON schemas of all the types that `documented` has referred to."""
    _, bodies = models_json_schema(
        [(body, "validation") for body in _bodies], ref_template=_REFERENCE.format("{model}")
    )
    _, replies = msgspec.json.schema_components(_replies, ref_template=_REFERENCE.format("{name}"))
    return dict(sorted((bodies["$defs"] | replies).items()))
