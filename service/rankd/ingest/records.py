"""Ingesting changes to users and items: validate all of them, then write them to the feature store."""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import NamedTuple

import msgspec

from rankd.errors import InvalidRequest, TooLarge
from rankd.features.parsing import UnreadableValue, parse
from rankd.features.schema import Schema
from rankd.ingest.messages import Change
from rankd.replies import WriteReceipt
from rankd.slicing import yield_to_event_loop
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import CLOCK_TOLERANCE
from rankd.store.records import RecordKind, RecordTooLarge, RecordWrite, WriteMode, encode, exceeded_limit
from rankd.validation import key_at

_RECORDS_PER_SLICE = 500  # other requests get a turn after this many have been validated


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
    for part in batched(changes, _RECORDS_PER_SLICE, strict=False):
        start = len(writes)
        if start:
            await yield_to_event_loop()
        writes += [_validate(f"{kind}s[{k}]", change, mode, now) for k, change in enumerate(part, start)]
        for field in fields:
            try:
                parse(field, [change.features.get(field.name) for change in part])
            except UnreadableValue as error:
                raise InvalidRequest(f"{kind}s[{start + error.index}].features.{field.name}", str(error)) from None
    return writes


def _validate(path: str, change: Change, mode: WriteMode, now: int) -> RecordWrite:
    """Check one change's time, size and id. `path` is its JSON path, for errors."""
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
    return RecordWrite(key_at(f"{path}.id", change.id), change.features, min(updated_at, now), mode)
