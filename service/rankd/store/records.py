"""Users and items as they are stored, and how a write changes them."""

from typing import Any, Literal, NamedTuple

import msgspec

Kind = Literal["user", "item"]


class Record(msgspec.Struct, omit_defaults=True):
    """Raw features. Each keeps the time of its write, so writes may arrive in any order."""

    features: dict[str, Any] = {}
    replaced_at: int = 0
    patched_at: dict[str, int] = {}  # only features written after replaced_at
    deleted_at: int | None = None

    @property
    def updated_at(self) -> int:
        return max([self.replaced_at, *self.patched_at.values()])

    @property
    def deleted(self) -> bool:
        return self.deleted_at is not None and self.replaced_at <= self.deleted_at and not self.patched_at


class Write(NamedTuple):
    key: str
    features: dict[str, Any]
    updated_at: int
    mode: Literal["put", "patch", "delete"] = "put"


def apply(record: Record, write: Write) -> Record | None:
    """The record after a write, or None if a later write has superseded it. In a tie, the later arrival wins."""
    at = write.updated_at
    if write.mode == "delete":
        at = max(at, record.updated_at)
        return Record(replaced_at=at, deleted_at=at)
    if at < record.replaced_at:
        return None
    # A write in the millisecond of a delete counts as just after it, so that the record shows.
    at += at == record.deleted_at
    newer = {name: when for name, when in record.patched_at.items() if when > at}
    if write.mode == "put":
        features = write.features | {name: record.features[name] for name in newer}
        return Record(features, at, newer, record.deleted_at)
    patch = {name: value for name, value in write.features.items() if name not in newer}
    if not patch and write.features:
        return None
    patched_at = record.patched_at | dict.fromkeys(patch, at)
    return Record(record.features | patch, record.replaced_at, patched_at, record.deleted_at)


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Record).decode


def as_json(record: Record) -> str | None:
    """Its features, or None if it is deleted."""
    return None if record.deleted else encode(record.features).decode()


def encode_new(features: list[str], times: list[int]) -> list[bytes]:
    """The records of first writes, from their features as JSON."""
    make: Any = Record
    return list(map(encode, map(make, map(msgspec.Raw, features), times, strict=True)))


def storable(value: object) -> bool:
    """Whether it could be read back."""
    try:
        msgspec.json.decode(encode(value))
    except ValueError, msgspec.MsgspecError:
        return False
    return True
