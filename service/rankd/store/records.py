"""Users and items as they are stored, and how a write changes them."""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from rankd.store.journal import JournalEntry

Kind = Literal["user", "item"]
KINDS: tuple[Kind, ...] = ("item", "user")

CLOCK_SKEW = 5000  # the clocks of two machines may differ by this many milliseconds

# Every change journals the whole record, so a record must be small beside a stream.
MAX_RECORD_BYTES, MAX_FEATURES, MAX_DEPTH = 256_000, 2000, 16


class LoadedValues(msgspec.Struct, omit_defaults=True):
    """What the files said of a record when they were last loaded."""

    standing: list[str] = []  # the features that still hold the files' value
    digests: dict[str, int] = {}  # a hash of the files' value of each other feature
    base: bool = False  # `replaced_at` is the time of a load, not of a PUT


class Record(msgspec.Struct, omit_defaults=True):
    """Raw features. Each keeps the time of its write, so writes may arrive in any order."""

    features: dict[str, Any] = {}
    replaced_at: int = 0
    patched_at: dict[str, int] = {}  # only features written after replaced_at
    deleted_at: int | None = None
    loaded: LoadedValues | bool = False  # True if all features are the files', and False if what they said is not known

    @property
    def updated_at(self) -> int:
        return max([self.replaced_at, *self.patched_at.values()])

    @property
    def deleted(self) -> bool:
        return self.deleted_at is not None and self.replaced_at <= self.deleted_at and not self.patched_at

    def written_at(self, name: str) -> int:
        return self.patched_at.get(name, self.replaced_at)

    def last_load(self) -> LoadedValues | None:
        return LoadedValues(list(self.features), base=True) if self.loaded is True else self.loaded or None


UNWRITTEN = Record(loaded=LoadedValues())


class RecordWrite(NamedTuple):
    key: str
    features: dict[str, Any]
    updated_at: int
    mode: Literal["put", "patch", "delete"] = "put"


class RecordTooLarge(ValueError):
    """A patch would take its record over a limit."""

    def __init__(self, write: RecordWrite, reason: str) -> None:
        super().__init__(f"with the stored features, {reason}")
        self.write = write


def tombstone(at: int) -> Record:
    return Record(replaced_at=at, deleted_at=at)


def apply(record: Record, write: RecordWrite) -> Record | None:
    """The record after a write, or None if a later write has superseded it. In a tie, the later arrival wins."""
    at = write.updated_at
    if write.mode == "delete":
        return tombstone(max(at, record.updated_at))
    if at < record.replaced_at:
        return None
    # A write in the millisecond of a delete counts as just after it, so that the record shows.
    at += at == record.deleted_at
    newer = {name: when for name, when in record.patched_at.items() if when > at}
    if write.mode == "put":
        features = write.features | {name: record.features[name] for name in newer}
        return Record(features, at, newer, record.deleted_at, _overwritten(record, record.features.keys() - newer))
    patch = {name: value for name, value in write.features.items() if name not in newer}
    if not patch and write.features:
        return None
    patched_at, loaded = record.patched_at | dict.fromkeys(patch, at), _overwritten(record, set(patch), patch=True)
    return Record(record.features | patch, record.replaced_at, patched_at, record.deleted_at, loaded)


def _overwritten(record: Record, names: set[str], *, patch: bool = False) -> LoadedValues | bool:
    """The memory of the last load, once a write has replaced these features."""
    if not (last := record.last_load()) or not (last.standing or last.base):
        return record.loaded
    digests = last.digests | {name: digest(record.features[name]) for name in last.standing if name in names}
    return LoadedValues([name for name in last.standing if name not in names], digests, last.base and patch)


def digest(value: object) -> int:
    return xxh3_64_intdigest(encode(value)) >> 16


def without_future(record: Record, now: int, instead: int) -> Record:
    """A write that is dated after `now` came through a wrong clock. It counts as made at `instead`."""
    if record.updated_at <= now + CLOCK_SKEW:
        return record
    instead = instead if record.deleted_at is None else max(instead, record.deleted_at + 1)
    replaced_at = instead if record.replaced_at > now + CLOCK_SKEW else record.replaced_at
    patched_at = {
        name: max(instead, replaced_at) if at > now + CLOCK_SKEW else at for name, at in record.patched_at.items()
    }
    return replace(record, replaced_at=replaced_at, patched_at=patched_at)


def after_deletion(record: Record, at: int) -> Record:
    """What a deletion at that moment leaves of a record."""
    if record.deleted or record.updated_at <= at:
        return tombstone(at)
    if record.deleted_at == at:
        return record
    features = {name: value for name, value in record.features.items() if record.written_at(name) > at}
    patched_at = {name: when for name, when in record.patched_at.items() if when > at}
    return Record(features, max(at, record.replaced_at), patched_at, at)


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Record).decode


def encode_new(features: list[str], times: list[int]) -> list[bytes]:
    """The records that a load makes, from their features as JSON."""
    return [
        f'{{"features":{text},"replaced_at":{at},"loaded":true}}'.encode()
        for text, at in zip(features, times, strict=True)
    ]


def entry_of(kind: Kind, key: str, at: int, data: str | None, replaced_at: int, rest: str | None) -> JournalEntry:
    """The journal's entry for a record: its features in `data`, and its other times and memory in `request`."""
    if kind == "user":
        return JournalEntry(kind, at, key, rest, timestamp=replaced_at, data=data)
    return JournalEntry(kind, at, None, rest, None, [key], replaced_at, data)


def journalled(kind: Kind, key: str, at: int, record: Record) -> JournalEntry:
    if record.deleted:
        return entry_of(kind, key, at, None, record.replaced_at, None)
    # Most records of a large store are as they were loaded, so that case takes no room.
    rest = encode(Record({}, 0, record.patched_at, record.deleted_at, record.loaded)).decode()
    return entry_of(
        kind, key, at, encode(record.features).decode(), record.replaced_at, None if rest == _AS_LOADED else rest
    )


_AS_LOADED = encode(Record(loaded=True)).decode()


def from_journal(at: int, data: str, replaced_at: int | None, rest: str | None) -> Record:
    """An entry of format 1 has no time but that of its arrival."""
    features = msgspec.json.decode(data)
    if replaced_at is None:
        return Record(features, at)
    return replace(decode(rest or _AS_LOADED), features=features, replaced_at=replaced_at)


def excess(features: dict[str, Any], text: bytes) -> str | None:
    """The limit that these features, which are `text` as JSON, are over."""
    if len(text) > MAX_RECORD_BYTES:
        return f"the record takes {len(text):,} bytes as JSON, and the limit is {MAX_RECORD_BYTES:,}"
    if len(features) > MAX_FEATURES:
        return f"the record has {len(features):,} features, and the limit is {MAX_FEATURES:,}"
    if text.count(b"[") + text.count(b"{") > MAX_DEPTH + 1 and _is_deep(features):
        return f"a value has over {MAX_DEPTH} levels of lists and objects"
    return None


def _is_deep(features: dict[str, Any]) -> bool:
    level: list[Any] = [features]
    for _ in range(MAX_DEPTH + 1):
        inner = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        level = [value for value in inner if isinstance(value, dict | list)]
    return bool(level)
