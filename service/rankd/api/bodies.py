"""Validating JSON bodies and encoding replies.

A body goes from bytes to a pydantic model in one pass, because FastAPI's own way takes longer than scoring does.
"""

from collections.abc import Callable, Iterable

import msgspec
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from rankd.ranking.engine import Engine
from rankd.ranking.messages import validated
from rankd.slicing import slices, yield_to_event_loop

LARGE = 262_144  # Validating more bytes than this in one go would keep other requests waiting.
_SLICE = 65_536  # A large body is validated in slices of this many bytes.
# Python writes these words into JSON and pydantic reads them. msgspec does not, so it is shown numbers in their place.
_STAND_INS = {b"NaN": b"7E-00070011", b"Infinity": b"7E-00070022"}
_encode = msgspec.json.Encoder().encode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_entries = msgspec.json.Decoder(list[msgspec.Raw]).decode
UNREADABLE = msgspec.MsgspecError, RecursionError, UnicodeError

# A body's members as unparsed JSON, with each long list split into its entries.
Outline = dict[str, msgspec.Raw | list[msgspec.Raw]]


def engine_of(request: Request) -> Engine:
    """Return the engine of the worker that has this request."""
    engine: Engine = request.scope["state"]["engine"]
    return engine


async def read[Body: BaseModel](request: Request, body: type[Body]) -> Body:
    """Read the request's body and validate it as this model."""
    return await validate(body, await request.scope["state"]["body_reader"].read(request))


async def validate[Body: BaseModel](
    body: type[Body], data: bytearray, check: Callable[[Outline], None] = lambda outline: None
) -> Body:
    """Validate JSON as this model.

    The long lists of a large body are validated in slices, between which other requests run. `check` sees the outline
    of such a body first, and can refuse it before that work is done.
    """
    if len(data) <= LARGE:
        return validated(body.model_validate_json, data)
    stand_ins: dict[bytes, bytes] = {}
    if (outline := await _outline(body, data)) is None and not any(map(data.__contains__, _STAND_INS.values())):
        stand_ins = _STAND_INS
        outline = await _outline(body, _replaced(bytes(data), stand_ins.items()))
    if outline is None:
        return validated(body.model_validate_json, data)  # Its error says what is wrong, and where.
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
            await yield_to_event_loop()
            getattr(whole, name).extend(getattr(part(required | {name: entries[span]}, span.start), name))
    await yield_to_event_loop()
    return whole


async def _outline(body: type[BaseModel], data: bytes | bytearray) -> Outline | None:
    """Return the body's outline, or None if it is not a JSON object."""
    try:
        outline: Outline = dict(members := _members(data))
        for name in body.model_fields:
            if len(members.get(name, b"")) > _SLICE and memoryview(members[name])[0] == ord("["):
                await yield_to_event_loop()
                outline[name] = _entries(members[name])
    except UNREADABLE:
        return None
    return outline


def _replaced(text: bytes, pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    for old, new in pairs:
        text = text.replace(old, new)
    return text


def reply(result: msgspec.Struct) -> Response:
    """Return the result as a JSON response."""
    return Response(_encode(result), media_type="application/json")
