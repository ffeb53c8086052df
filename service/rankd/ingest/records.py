"""Ingesting changes to users and items: validate all of them, then write them to the feature store."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from rankd.errors import InvalidRequest, TooLarge
from rankd.features.parsing import UnreadableValue, parse
from rankd.features.schema import Field, Schema
from rankd.ingest.messages import Change
from rankd.replies import WriteReceipt
from rankd.slicing import yield_to_event_loop
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import CLOCK_TOLERANCE
from rankd.store.records import RecordKind, RecordTooLarge, RecordWrite, WriteMode, encode, exceeded_limit
from rankd.validation import key_at

_WORK_PER_SLICE = 50_000  # other requests get a turn after this much validation, which is counted in bytes of JSON
_WORK_PER_RECORD = 100


class IngestedRecords(NamedTuple):
    """The receipt for the sender, and the keys of the batch's records, which a caller may have to evict from caches."""

    receipt: WriteReceipt
    keys: list[str]


async def ingest_records(
    store: FeatureStore, kind: RecordKind, changes: Sequence[Change], schemas: Iterable[Schema], *, patch: bool = False
) -> IngestedRecords:
    """Validate and store a batch of changes. If any is invalid, raise `InvalidRequest` and store none.

    A change replaces its record, or with `patch` only the features that it names. `schemas` are those of the served
    models; a value that one of them could not parse is refused.
    """
    writes = await _validate_batch(kind, changes, schemas, "patch" if patch else "put", store.clock())
    try:
        stored = await store.write(kind, writes)
    except RecordTooLarge as error:
        raise TooLarge(f"{kind}s[{writes.index(error.write)}].features", str(error)) from None
    return IngestedRecords(WriteReceipt(stored, len(writes) - stored), [write.key for write in writes])


async def delete_record(store: FeatureStore, kind: RecordKind, id: str) -> str:
    """Delete an item, or a user with their histories and anonymous ids. Return the record's key."""
    key = key_at("id", id)
    await store.write(kind, [RecordWrite(key, {}, store.clock(), "delete")])
    return key


async def _validate_batch(
    kind: RecordKind, changes: Sequence[Change], schemas: Iterable[Schema], mode: WriteMode, now: int
) -> list[RecordWrite]:
    fields = {field for schema in schemas for field in schema.side(kind)}
    writes: list[RecordWrite] = []
    start = work = 0
    for k, change in enumerate(changes):
        write, size = _validate(f"{kind}s[{k}]", change, mode, now)
        writes.append(write)
        work += _WORK_PER_RECORD + size
        if work > _WORK_PER_SLICE:
            _check_values(kind, fields, writes, start)
            start, work = len(writes), 0
            await yield_to_event_loop()
    _check_values(kind, fields, writes, start)
    return writes


def _check_values(kind: RecordKind, fields: Iterable[Field], writes: list[RecordWrite], start: int) -> None:
    """Refuse a value that its field cannot parse, in the writes from `start` on."""
    for field in fields:
        try:
            parse(field, [write.features.get(field.name) for write in writes[start:]])
        except UnreadableValue as error:
            raise InvalidRequest(f"{kind}s[{start + error.index}].features.{field.name}", str(error)) from None


def _validate(path: str, change: Change, mode: WriteMode, now: int) -> tuple[RecordWrite, int]:
    """Check one change's time, size and id, and return its write and its bytes. `path` is its JSON path, for errors."""
    updated_at = now if change.updated_at is None else change.updated_at
    if updated_at > now + CLOCK_TOLERANCE:
        raise InvalidRequest(f"{path}.updated_at", "it is in the future, and would block every later write")
    try:
        text = encode(change.features)
        if reason := exceeded_limit(change.features, text):
            raise TooLarge(f"{path}.features", reason)
        msgspec.json.decode(text)  # msgspec encodes some numbers that it cannot decode again
    except ValueError, msgspec.MsgspecError:
        raise InvalidRequest(f"{path}.features", "a number has too many digits") from None
    return RecordWrite(key_at(f"{path}.id", change.id), change.features, min(updated_at, now), mode), len(text)
