"""Merging a stored record with a row of the data files, or with a lost record from the journal's files."""

from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec.structs import replace

from rankd.store.records import UNWRITTEN, LoadedValues, Record, RecordWrite, apply_write, digest


class FileRow(NamedTuple):
    """What the data files say about one user or item."""

    features: dict[str, Any]
    at: int
    dated: bool = False  # whether `at` is the row's own `updated_at`, and not the time when its file last changed
    columns: Collection[str] = ()  # all columns of its file; those that `features` lacks are empty in this row


def merge_file_row(record: Record, row: FileRow) -> Record:
    """Return the record after a load of this row.

    A value is written if it is new or has changed since the last load, and is not older than the stored one. A cell
    that has become empty removes the value that an earlier load wrote. Other features stay.
    """
    # Copying a file changes its time, so only the row's own `updated_at` can show that it came after a deletion.
    after_deletion = record.deleted_at is None or (row.dated and row.at > record.deleted_at)
    if record.deleted:
        return Record(row.features, row.at, {}, record.deleted_at, loaded=True) if after_deletion else record
    if record == UNWRITTEN:
        return Record(row.features, row.at, loaded=True)

    last_load = record.last_load()
    from_files = dict.fromkeys(last_load.standing if last_load else ())  # an ordered set of feature names
    digests = dict(last_load.digests if last_load else {})
    features = dict(record.features)
    written = []
    for name, value in row.features.items():
        is_newer = row.at >= record.written_at(name)
        value_digest = digest(value)
        if name in from_files:
            wins = is_newer and value_digest != digest(features[name])
        elif last_load:
            wins = is_newer and value_digest != digests.get(name) and (name in digests or after_deletion)
        else:  # nothing tells whether the stored value was loaded or sent, so only a dated row replaces it
            wins = is_newer and after_deletion and (row.dated or name not in features)
        if wins:
            features[name] = value
            from_files[name] = None
            written.append(name)
            digests.pop(name, None)
        elif name not in from_files:
            digests[name] = value_digest
    emptied = [name for name in from_files if name in row.columns and name not in row.features]
    for name in emptied:
        if row.at >= record.written_at(name):
            del features[name], from_files[name]

    if record.loaded is True:
        return replace(record, features=features, replaced_at=row.at) if features != record.features else record
    patched_at = {name: at for name, at in record.patched_at.items() if name in features}
    loaded = LoadedValues(list(from_files), digests, bool(last_load and last_load.base))
    return Record(features, record.replaced_at, patched_at | dict.fromkeys(written, row.at), record.deleted_at, loaded)


def without_loaded_values(record: Record) -> Record:
    """Return the record with only the features that puts and patches wrote."""
    last_load = record.last_load()
    if not last_load:
        return record
    features = {name: value for name, value in record.features.items() if name not in last_load.standing}
    patched_at = {name: at for name, at in record.patched_at.items() if name in features}
    return Record(features, 0 if last_load.base else record.replaced_at, patched_at, record.deleted_at, LoadedValues())


def merge_lost_record(record: Record, lost: Record) -> Record:
    """Return the record that the store would hold if it had never lost `lost`.

    The loads, puts and patches that made `record` are replayed on top of the lost record.
    """
    if record.deleted_at is not None and record.deleted_at >= lost.updated_at:
        return record
    if record == UNWRITTEN or record.deleted:
        return lost
    last_load = record.last_load()
    merged = lost
    sent = record.features
    if last_load and last_load.base:  # a load into the empty store took every value for new, and must be judged again
        sent = without_loaded_values(record).features
        loaded = {name: record.features[name] for name in last_load.standing}
        merged = merge_file_row(merged, FileRow(loaded, max(map(record.written_at, loaded), default=0)))
    elif record.replaced_at > (record.deleted_at or 0):
        put = {name: value for name, value in sent.items() if name not in record.patched_at}
        merged = apply_write(merged, RecordWrite("", put, record.replaced_at)) or merged
    for name in sent.keys() & record.patched_at:
        merged = apply_write(merged, RecordWrite("", {name: sent[name]}, record.patched_at[name], "patch")) or merged
    return _with_load_digests(merged, record)


def _with_load_digests(merged: Record, record: Record) -> Record:
    """Carry over what `record` knows of the files' values, for the features of `merged` that hold another value."""
    record_load = record.last_load()
    merged_load = merged.last_load()
    if not record_load or not merged_load:
        return merged
    digests = record_load.digests | {name: digest(record.features[name]) for name in record_load.standing}
    digests = {name: value for name, value in digests.items() if name not in merged_load.standing}
    return replace(merged, loaded=replace(merged_load, digests=merged_load.digests | digests)) if digests else merged
