"""/v1/users and /v1/items."""

from collections import defaultdict
from itertools import batched
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.convertors import PathConvertor, register_url_convertor

from rankd.api.bodies import engine_of, read, reply
from rankd.api.openapi import documented
from rankd.clock import HOUR
from rankd.errors import InvalidRequest, NotFound, TooLarge
from rankd.features.parsing import UnreadableValue, parse
from rankd.features.schema import CLICK
from rankd.features.times import format_time
from rankd.ranking.engine import Engine
from rankd.ranking.messages import STRICT, Features, Id, Many, Moment, key_at
from rankd.replies import Item, User, WriteReceipt
from rankd.slicing import give_way
from rankd.store.records import Kind, RecordTooLarge, RecordWrite, encode, excess

_SLICE = 500  # records that are checked before other requests get a turn


class _Anything(PathConvertor):
    regex = "(?s:.*)"  # starlette's own stops at a line break, which an id may hold


register_url_convertor("anything", _Anything())
router = APIRouter()


class Change(BaseModel):
    model_config = STRICT

    id: Id
    features: Features = {}
    updated_at: Moment | None = None


class Items(BaseModel):
    model_config = STRICT

    items: Many[Change]


class Users(BaseModel):
    model_config = STRICT

    users: Many[Change]


@router.put("/v1/items", openapi_extra=documented(WriteReceipt, Items), operation_id="put_items")
@router.patch("/v1/items", openapi_extra=documented(WriteReceipt, Items), operation_id="patch_items")
async def write_items(request: Request) -> Response:
    """PUT replaces each record, and PATCH changes the named features. The latest `updated_at` wins."""
    return await _write(request, "item", (await read(request, Items)).items)


@router.put("/v1/users", openapi_extra=documented(WriteReceipt, Users), operation_id="put_users")
@router.patch("/v1/users", openapi_extra=documented(WriteReceipt, Users), operation_id="patch_users")
async def write_users(request: Request) -> Response:
    """PUT replaces each profile, and PATCH changes the named features. The latest `updated_at` wins."""
    return await _write(request, "user", (await read(request, Users)).users)


@router.get("/v1/items/{id:anything}", openapi_extra=documented(Item))
async def get_item(id: str, request: Request) -> Response:
    key = key_at("id", id)
    if (record := await engine_of(request).store.record("item", key)) is None:
        raise NotFound(f'There is no item "{key}".')
    return reply(Item(key, record.features, format_time(record.updated_at)))


@router.get("/v1/users/{id:anything}", openapi_extra=documented(User))
async def get_user(id: str, request: Request) -> Response:
    """The profile, the history of clicks, and that of each other type of event; oldest first."""
    key, store = key_at("id", id), engine_of(request).store
    record, histories = await store.record("user", key), defaultdict(list)
    for entry in sorted(await store.backend.clicks(key)):
        histories[entry.type].append(entry.item)
    if record is None and not histories:
        raise NotFound(f'There is no user "{key}".')
    features, at = (record.features, format_time(record.updated_at)) if record else ({}, None)
    return reply(User(key, features, at, histories.pop(CLICK, []), histories))


@router.delete("/v1/items/{id:anything}", status_code=204)
async def delete_item(id: str, request: Request) -> None:
    await _delete(engine_of(request), "item", id)


@router.delete("/v1/users/{id:anything}", status_code=204)
async def delete_user(id: str, request: Request) -> None:
    """Remove the profile and the history."""
    await _delete(engine_of(request), "user", id)


async def _delete(engine: Engine, kind: Kind, id: str) -> None:
    await _store(engine, kind, [RecordWrite(key_at("id", id), {}, engine.clock(), "delete")])


async def _write(request: Request, kind: Kind, changes: list[Change]) -> Response:
    engine, writes = engine_of(request), list[RecordWrite]()
    mode: Literal["put", "patch"] = "put" if request.method == "PUT" else "patch"
    fields, now = {f for model in engine.models.served.values() for f in model.schema.side(kind)}, engine.clock()
    for part in batched(changes, _SLICE, strict=False):
        if start := len(writes):
            await give_way()
        writes += [_checked(f"{kind}s[{k}]", change, mode, now) for k, change in enumerate(part, start)]
        for field in fields:
            try:
                parse(field, [change.features.get(field.name) for change in part])
            except UnreadableValue as error:
                raise InvalidRequest(f"{kind}s[{start + error.index}].features.{field.name}", str(error)) from None
    try:
        stored = await _store(engine, kind, writes)
    except RecordTooLarge as error:
        raise TooLarge(f"{kind}s[{writes.index(error.write)}].features", str(error)) from None
    return reply(WriteReceipt(stored, len(writes) - stored))


def _checked(field: str, change: Change, mode: Literal["put", "patch"], now: int) -> RecordWrite:
    at = now if change.updated_at is None else change.updated_at
    if at > now + HOUR:
        raise InvalidRequest(f"{field}.updated_at", "it is in the future, and would block every later write")
    try:
        if reason := excess(change.features, text := encode(change.features)):
            raise TooLarge(f"{field}.features", reason)
        msgspec.json.decode(text)  # what is stored must be readable
    except ValueError, msgspec.MsgspecError:
        raise InvalidRequest(f"{field}.features", "a number has too many digits") from None
    return RecordWrite(key_at(f"{field}.id", change.id), change.features, min(at, now), mode)


async def _store(engine: Engine, kind: Kind, writes: list[RecordWrite]) -> int:
    stored = await engine.store.write(kind, writes)
    if kind == "item":  # this worker need not wait for the feed
        engine.models.forget([write.key for write in writes])
    return stored
