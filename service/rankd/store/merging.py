"""How a row of the files, or a record from the journal's files, joins the record that a store holds."""

from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec.structs import replace

from rankd.store.records import UNWRITTEN, LoadedValues, Record, RecordWrite, apply, digest


class FileRow(NamedTuple):
    """What the files say of one user or item."""

    features: dict[str, Any]
    at: int
    dated: bool = False  # `at` is the row's own `updated_at`, not the time of its file
    columns: Collection[str] = ()  # those of its file; it has left the ones empty that are not among its features


def with_row(record: Record, row: FileRow) -> Record:
    """The record after a load. A value is written if it is new or has changed since the last load, and is not older
    than the stored one. Other features stay.

    Copying a file changes its time, so only the row's own `updated_at` can show that it came after a deletion.
    """
    after_deletion = record.deleted_at is None or (row.dated and row.at > record.deleted_at)
    if record.deleted:
        return Record(row.features, row.at, {}, record.deleted_at, True) if after_deletion else record
    if record == UNWRITTEN:
        return Record(row.features, row.at, loaded=True)
    last = record.last_load()
    standing, digests = dict.fromkeys(last.standing if last else ()), dict(last.digests if last else {})
    features, written = dict(record.features), []
    for name, value in row.features.items():
        is_newer, hashed = row.at >= record.written_at(name), digest(value)
        if name in standing:
            wins = is_newer and hashed != digest(features[name])
        elif last:
            wins = is_newer and hashed != digests.get(name) and (name in digests or after_deletion)
        else:  # nothing tells a stored value that was loaded from one that was sent, so it stays
            wins = is_newer and after_deletion and (row.dated or name not in features)
        if wins:
            features[name], standing[name] = value, None
            written.append(name)
            digests.pop(name, None)
        elif name not in standing:
            digests[name] = hashed
    for name in [name for name in standing if name in row.columns and name not in row.features]:
        if row.at >= record.written_at(name):
            del features[name], standing[name]
    if record.loaded is True:
        return replace(record, features=features, replaced_at=row.at) if features != record.features else record
    patched_at = {name: at for name, at in record.patched_at.items() if name in features}
    loaded = LoadedValues(list(standing), digests, bool(last and last.base))
    return Record(features, record.replaced_at, patched_at | dict.fromkeys(written, row.at), record.deleted_at, loaded)


def without_loaded(record: Record) -> Record:
    """What writes alone have made of a record."""
    if not (last := record.last_load()):
        return record
    features = {name: value for name, value in record.features.items() if name not in last.standing}
    patched_at = {name: at for name, at in record.patched_at.items() if name in features}
    return Record(features, 0 if last.base else record.replaced_at, patched_at, record.deleted_at, LoadedValues())


def with_earlier(record: Record, earlier: Record) -> Record:
    """The record that a store would hold if it had not lost `earlier`."""
    if record.deleted_at is not None and record.deleted_at >= earlier.updated_at:
        return record
    if record == UNWRITTEN or record.deleted:
        return earlier
    last, result, sent = record.last_load(), earlier, record.features
    if last and last.base:  # a load into the empty store took every value for new, and must be judged again
        sent = without_loaded(record).features
        loaded = {name: record.features[name] for name in last.standing}
        result = with_row(result, FileRow(loaded, max(map(record.written_at, loaded), default=0)))
    elif record.replaced_at > (record.deleted_at or 0):
        whole = {name: value for name, value in sent.items() if name not in record.patched_at}
        result = apply(result, RecordWrite("", whole, record.replaced_at)) or result
    for name in sent.keys() & record.patched_at:
        result = apply(result, RecordWrite("", {name: sent[name]}, record.patched_at[name], "patch")) or result
    return _remembering(result, record)


def _remembering(result: Record, record: Record) -> Record:
    """With what a load has told `record` of the features that no longer hold the files' value."""
    if not (told := record.last_load()) or not (last := result.last_load()):
        return result
    digests = told.digests | {name: digest(record.features[name]) for name in told.standing}
    digests = {name: value for name, value in digests.items() if name not in last.standing}
    return replace(result, loaded=replace(last, digests=last.digests | digests)) if digests else result
