"""The routes that write, read and delete records: /v1/users and /v1/items."""

from collections import defaultdict

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from rankd.api.bodies import engine_of, read, reply
from rankd.api.openapi import documented
from rankd.errors import NotFound
from rankd.features.schema import CLICK, IMPRESSION
from rankd.features.times import format_time
from rankd.ingest.messages import Change, Items, Users
from rankd.ingest.records import delete_record, ingest_records
from rankd.replies import Item, User, WriteReceipt
from rankd.store.records import RecordKind
from rankd.validation import key_at


class _AnyTextConvertor(PathConvertor):
    """Matches any id in a path. Starlette's own convertor stops at a line break, which an id may hold."""

    regex = "(?s:.*)"


register_url_convertor("anything", _AnyTextConvertor())
router = APIRouter()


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
    """Return the item's stored features."""
    key = key_at("id", id)
    if (record := await engine_of(request).store.record("item", key)) is None:
        raise NotFound(f'There is no item "{key}".')
    return reply(Item(key, record.features, format_time(record.updated_at)))


@router.get("/v1/users/{id:anything}", openapi_extra=documented(User))
async def get_user(id: str, request: Request) -> Response:
    """Return the user's profile, click history, and history of each other event type, oldest first."""
    key = key_at("id", id)
    store = engine_of(request).store
    record = await store.record("user", key)
    histories: dict[str, list[str]] = defaultdict(list)
    for entry in sorted(await store.backend.read_history(key)):
        histories[entry.type].append(entry.item)
    if record is None and not histories:
        raise NotFound(f'There is no user "{key}".')
    features, updated_at = (record.features, format_time(record.updated_at)) if record else ({}, None)
    clicks, impressions = histories.pop(CLICK, []), histories.pop(IMPRESSION, [])
    return reply(User(key, features, updated_at, clicks, histories, impressions))


@router.delete("/v1/items/{id:anything}", status_code=204)
async def delete_item(id: str, request: Request) -> None:
    """Delete the item. Only a newer write brings it back."""
    engine = engine_of(request)
    key = await delete_record(engine.store, "item", id)
    engine.models.forget([key])


@router.delete("/v1/users/{id:anything}", status_code=204)
async def delete_user(id: str, request: Request) -> None:
    """Delete the user's profile, histories and anonymous ids."""
    await delete_record(engine_of(request).store, "user", id)


async def _write(request: Request, kind: RecordKind, changes: list[Change]) -> Response:
    engine = engine_of(request)
    schemas = [model.schema for model in engine.models.served.values()]
    receipt, keys = await ingest_records(engine.store, kind, changes, schemas, patch=request.method == "PATCH")
    if kind == "item":  # this worker evicts them from its item cache at once; the others wait for the change feed
        engine.models.forget(keys)
    return reply(receipt)
