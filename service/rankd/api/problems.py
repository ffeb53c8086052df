"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from rankd.errors import InvalidRequest, NotFound, RankdError, TooLarge, TooSlow

MEDIA_TYPE = "application/problem+json"


class Problem(msgspec.Struct):
    """An error, as RFC 9457 describes it. `field` is the JSON path of the value at fault, if there is one."""

    type: str
    title: str
    status: int
    detail: str
    field: str | None


def problem(status: int, detail: str, field: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    document = Problem("about:blank", HTTPStatus(status).phrase, status, detail, field)
    return Response(msgspec.json.encode(document), status, headers, MEDIA_TYPE)


async def on_error(_: Request, error: Exception) -> Response:
    """Return the response for an exception. One that is not meant for users reveals nothing."""
    if isinstance(error, InvalidRequest):
        status = 413 if isinstance(error, TooLarge) else 408 if isinstance(error, TooSlow) else 422
        return problem(status, str(error), error.field, {"Connection": "close"} if status == 408 else None)
    if isinstance(error, NotFound):
        return problem(404, str(error))
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, headers=error.headers)
    if not isinstance(error, RankdError):
        return problem(500, "This is a fault in rankd. Its log has the details.")
    return _unavailable(str(error))


@lru_cache(8)  # Under overload most requests get this response, so it is built once.
def _unavailable(detail: str) -> Response:
    return problem(503, detail, headers={"Retry-After": "1"})
