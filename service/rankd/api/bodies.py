"""JSON in and out, and its description for OpenAPI.

Bodies go from bytes to a model in one pass. FastAPI's own way takes longer than scoring does.
"""

import asyncio
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

import msgspec
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response

from rankd.api.problems import MEDIA_TYPE, Problem
from rankd.errors import InvalidRequest, Overloaded, TooLarge, TooSlow
from rankd.ranking.engine import Engine
from rankd.ranking.messages import validated
from rankd.settings import Settings
from rankd.slicing import give_way, slices

_SMALL = 65_536  # bytes; a connection's own buffers are as large
LARGE = 262_144  # bytes; validating more in one go would keep other requests waiting
_SLICE = 65_536  # bytes of a large body that are validated in one go
# Python writes these words into JSON and pydantic reads them. msgspec does not, so it is shown numbers in their place.
_STAND_INS = {b"NaN": b"7E-00070011", b"Infinity": b"7E-00070022"}
_HOLD = 0.2  # seconds
_REFERENCE = "#/components/schemas/{}"
_bodies: set[type[BaseModel]] = set()
_replies: set[type[msgspec.Struct]] = {Problem}
_encode = msgspec.json.Encoder().encode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_entries = msgspec.json.Decoder(list[msgspec.Raw]).decode
UNREADABLE = msgspec.MsgspecError, RecursionError, UnicodeError

Outline = dict[str, msgspec.Raw | list[msgspec.Raw]]


def engine_of(request: Request) -> Engine:
    engine: Engine = request.scope["state"]["engine"]
    return engine


async def read[Body: BaseModel](request: Request, body: type[Body]) -> Body:
    return await validate(body, await request.scope["state"]["intake"].content(request))


async def validate[Body: BaseModel](
    body: type[Body], data: bytearray, check: Callable[[Outline], None] = lambda outline: None
) -> Body:
    """A large body's long lists are validated in slices. `check` can refuse such a body by its outline first."""
    if len(data) <= LARGE:
        return validated(body.model_validate_json, data)
    stand_ins: dict[bytes, bytes] = {}
    if (outline := await _outline(body, data)) is None and not any(map(data.__contains__, _STAND_INS.values())):
        stand_ins = _STAND_INS
        outline = await _outline(body, _replaced(bytes(data), stand_ins.items()))
    if outline is None:
        return validated(body.model_validate_json, data)  # which says what is wrong, and where
    check(outline)

    def part(members: Outline, first: int = 0) -> Body:
        text = _replaced(_encode(members), ((number, word) for word, number in stand_ins.items()))
        return validated(body.model_validate_json, text, first)

    lists = {name: value for name, value in outline.items() if isinstance(value, list)}
    rest: Outline = outline | {name: [] for name in lists}
    whole = part(rest)
    required = {name: value for name, value in rest.items() if body.model_fields[name].is_required()}
    for name, entries in lists.items():
        for span in slices(map(len, entries), _SLICE):
            await give_way()
            getattr(whole, name).extend(getattr(part(required | {name: entries[span]}, span.start), name))
    await give_way()
    return whole


async def _outline(body: type[BaseModel], data: bytes | bytearray) -> Outline | None:
    """The body's members as unparsed JSON, with each long list split into its entries. None if it is no JSON object."""
    try:
        outline: Outline = dict(members := _members(data))
        for name in body.model_fields:
            if len(members.get(name, b"")) > _SLICE and memoryview(members[name])[0] == ord("["):
                await give_way()
                outline[name] = _entries(members[name])
    except UNREADABLE:
        return None
    return outline


def _replaced(text: bytes, pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    for old, new in pairs:
        text = text.replace(old, new)
    return text


class BodyReader:
    """Reads a worker's bodies, within a size and a time each. Large ones share some memory until their requests end."""

    def __init__(self, settings: Settings) -> None:
        self._limit, self._seconds, self._room = (
            settings.max_body_bytes,
            settings.body_seconds,
            4 * settings.max_body_bytes,
        )
        self._deadlines: dict[asyncio.Task[Any], float] = {}

    async def content(self, request: Request) -> bytearray:
        declared = next((int(value) for name, value in request.scope["headers"] if name == b"content-length"), 0)
        data, more, task = bytearray(), True, asyncio.current_task()
        assert task is not None
        self._deadlines[task] = monotonic() + self._seconds
        try:
            while more and max(declared, len(data)) <= self._limit:
                message = await request.receive()
                if message["type"] != "http.request":
                    raise InvalidRequest("body", "the client left before it was complete")
                if len(data) + len(part := message.get("body", b"")) > _SMALL:
                    await self._take_room(task, len(part))
                data += part
                more = message.get("more_body", False)
        except asyncio.CancelledError:
            if task in self._deadlines or task.uncancel():
                raise
            raise TooSlow("body", f"it did not arrive within {self._seconds:g} s (RANKD_BODY_SECONDS)") from None
        finally:
            self._deadlines.pop(task, None)
        if max(declared, len(data)) > self._limit:
            raise TooLarge("body", f"it is over the limit of {self._limit} bytes (RANKD_MAX_BODY_BYTES)")
        return data

    async def end_slow_ones(self) -> None:
        """To be repeated. A timer for each body would cost more than reading it."""
        now = monotonic()
        for task in [task for task, deadline in self._deadlines.items() if deadline < now]:
            del self._deadlines[task]
            task.cancel()

    async def _take_room(self, task: asyncio.Task[Any], size: int) -> None:
        if size > self._room:
            await asyncio.sleep(_HOLD)  # room may come free; if not, a caller that retries at once is slowed down
        if size > self._room:
            raise Overloaded("The worker holds as many large bodies as it may.")
        self._room -= size
        task.add_done_callback(lambda _: self._give_back(size))

    def _give_back(self, size: int) -> None:
        self._room += size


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
