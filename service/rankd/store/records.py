"""Records, which are users and items as they are stored, and how a write changes them.

For each feature, the write with the latest `updated_at` wins. These functions are pure; `FeatureStore` does the I/O.
"""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from rankd.store.journal import ITEMS, JournalEntry, stream_of

RecordKind = Literal["user", "item"]
RECORD_KINDS: tuple[RecordKind, ...] = ("item", "user")
WriteMode = Literal["put", "patch", "delete"]

CLOCK_SKEW = 5000  # the clocks of two machines may differ by this many milliseconds

# Every change journals the whole record, so a record must be small beside a stream.
MAX_RECORD_BYTES = 256_000
MAX_FEATURES = 2000
MAX_DEPTH = 16


class LoadedValues(msgspec.Struct, omit_defaults=True):
    """What the data files said about a record at the last load, so that the next load writes only what has changed."""

    standing: list[str] = []  # the features that still hold the files' value
    digests: dict[str, int] = {}  # a hash of the files' value of each other feature
    base: bool = False  # whether `replaced_at` is the time of a load, not of a PUT


class Record(msgspec.Struct, omit_defaults=True):
    """A user's or an item's raw features. Each feature keeps the time of its write, so writes may come in any order."""

    features: dict[str, Any] = {}
    replaced_at: int = 0  # the time of the last put, load or delete of the whole record
    patched_at: dict[str, int] = {}  # the times of the features that were written after `replaced_at`
    deleted_at: int | None = None
    # True means that all features come from the files, and False that it is not known what the files said.
    loaded: LoadedValues | bool = False

    @property
    def updated_at(self) -> int:
        return max([self.replaced_at, *self.patched_at.values()])

    @property
    def deleted(self) -> bool:
        """Whether this is a tombstone: the record was deleted, and nothing has been written since."""
        return self.deleted_at is not None and self.replaced_at <= self.deleted_at and not self.patched_at

    def written_at(self, name: str) -> int:
        """Return when a feature was last written."""
        return self.patched_at.get(name, self.replaced_at)

    def last_load(self) -> LoadedValues | None:
        """Return `loaded` in its full form, or None if it is not known what the files said."""
        return LoadedValues(list(self.features), base=True) if self.loaded is True else self.loaded or None


UNWRITTEN = Record(loaded=LoadedValues())  # the record of a key that the store does not have


class RecordWrite(NamedTuple):
    """A put, patch or delete of one record."""

    key: str
    features: dict[str, Any]
    updated_at: int
    mode: WriteMode = "put"


class RecordTooLarge(ValueError):
    """A patch would take its record over a limit."""

    def __init__(self, write: RecordWrite, reason: str) -> None:
        super().__init__(f"with the stored features, {reason}")
        self.write = write


def record_stream(kind: RecordKind, key: str) -> str:
    """Return the journal stream that a record's changes go to."""
    return ITEMS if kind == "item" else stream_of(key)


def tombstone(at: int) -> Record:
    """Return the record that stands for a deletion at that time."""
    return Record(replaced_at=at, deleted_at=at)


def apply_write(record: Record, write: RecordWrite) -> Record | None:
    """Return the record after a write, or None if a later write has superseded it. In a tie, the later arrival wins."""
    at = write.updated_at
    if write.mode == "delete":
        return tombstone(max(at, record.updated_at))
    if at < record.replaced_at:
        return None
    # A write in the millisecond of a delete counts as just after it, so that the record shows.
    if at == record.deleted_at:
        at += 1
    newer = {name: when for name, when in record.patched_at.items() if when > at}
    if write.mode == "put":
        features = write.features | {name: record.features[name] for name in newer}
        loaded = _loaded_after_write(record, record.features.keys() - newer)
        return Record(features, at, newer, record.deleted_at, loaded)
    patch = {name: value for name, value in write.features.items() if name not in newer}
    if not patch and write.features:
        return None
    patched_at = record.patched_at | dict.fromkeys(patch, at)
    loaded = _loaded_after_write(record, set(patch), patch=True)
    return Record(record.features | patch, record.replaced_at, patched_at, record.deleted_at, loaded)


def _loaded_after_write(record: Record, names: set[str], *, patch: bool = False) -> LoadedValues | bool:
    """Return the record's `loaded` as it is once a write has replaced the named features."""
    last = record.last_load()
    if not last or not (last.standing or last.base):
        return record.loaded
    digests = last.digests | {name: digest(record.features[name]) for name in last.standing if name in names}
    return LoadedValues([name for name in last.standing if name not in names], digests, last.base and patch)


def digest(value: object) -> int:
    """Return a 48-bit hash of a feature's value."""
    return xxh3_64_intdigest(encode(value)) >> 16


def without_future_times(record: Record, now: int, instead: int) -> Record:
    """Redate to `instead` the record's writes that are dated after `now`, since they came from a wrong clock."""
    if record.updated_at <= now + CLOCK_SKEW:
        return record
    instead = instead if record.deleted_at is None else max(instead, record.deleted_at + 1)
    replaced_at = instead if record.replaced_at > now + CLOCK_SKEW else record.replaced_at
    patched_at = {
        name: max(instead, replaced_at) if at > now + CLOCK_SKEW else at for name, at in record.patched_at.items()
    }
    return replace(record, replaced_at=replaced_at, patched_at=patched_at)


def after_deletion(record: Record, at: int) -> Record:
    """Return what a deletion at that time leaves of a record: the features that were written later, or a tombstone."""
    if record.deleted or record.updated_at <= at:
        return tombstone(at)
    if record.deleted_at == at:
        return record
    features = {name: value for name, value in record.features.items() if record.written_at(name) > at}
    patched_at = {name: when for name, when in record.patched_at.items() if when > at}
    return Record(features, max(at, record.replaced_at), patched_at, at)


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Record).decode


def encode_loaded(features: list[str], times: list[int]) -> list[bytes]:
    """Encode the new records that a load makes, straight from their features as JSON text."""
    return [
        f'{{"features":{text},"replaced_at":{at},"loaded":true}}'.encode()
        for text, at in zip(features, times, strict=True)
    ]


def record_entry(
    kind: RecordKind, key: str, at: int, data: str | None, replaced_at: int, rest: str | None
) -> JournalEntry:
    """Make a record's journal entry from its encoded parts.

    `data` is its features as JSON, or None for a tombstone. `rest` is its remaining fields, and goes in `request`.
    """
    if kind == "user":
        return JournalEntry(kind, at, key, rest, timestamp=replaced_at, data=data)
    return JournalEntry(kind, at, None, rest, None, [key], replaced_at, data)


def to_journal(kind: RecordKind, key: str, at: int, record: Record) -> JournalEntry:
    """Return the journal entry that holds a whole record."""
    if record.deleted:
        return record_entry(kind, key, at, None, record.replaced_at, None)
    # Most records of a large store are as they were loaded, so that case takes no room.
    rest = encode(Record({}, 0, record.patched_at, record.deleted_at, record.loaded)).decode()
    data = encode(record.features).decode()
    return record_entry(kind, key, at, data, record.replaced_at, None if rest == _AS_LOADED else rest)


_AS_LOADED = encode(Record(loaded=True)).decode()


def from_journal(at: int, data: str, replaced_at: int | None, rest: str | None) -> Record:
    """Rebuild a record from the parts of its journal entry. An entry of format 1 has only its time of arrival."""
    features = msgspec.json.decode(data)
    if replaced_at is None:
        return Record(features, at)
    return replace(decode(rest or _AS_LOADED), features=features, replaced_at=replaced_at)


def exceeded_limit(features: dict[str, Any], text: bytes) -> str | None:
    """Return a message about the limit that a record exceeds, or None. `text` is its features as JSON."""
    if len(text) > MAX_RECORD_BYTES:
        return f"the record takes {len(text):,} bytes as JSON, and the limit is {MAX_RECORD_BYTES:,}"
    if len(features) > MAX_FEATURES:
        return f"the record has {len(features):,} features, and the limit is {MAX_FEATURES:,}"
    if text.count(b"[") + text.count(b"{") > MAX_DEPTH + 1 and _is_too_deep(features):
        return f"a value has over {MAX_DEPTH} levels of lists and objects"
    return None


def _is_too_deep(features: dict[str, Any]) -> bool:
    level: list[Any] = [features]
    for _ in range(MAX_DEPTH + 1):
        inner = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        level = [value for value in inner if isinstance(value, dict | list)]
    return bool(level)
