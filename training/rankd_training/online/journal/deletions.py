"""Deleted users and items: what the journal remembers of them, and the purge of the users from its files.

Two lists outlast both the store and the purge. Neither holds an id itself, and one cannot be worked out from the other.

- `recovery/deletions.json` has a hash of each deleted id and the time, so that no load or restore brings it back.
- `forgotten.npy` has the FeatureIDs of deleted users, whose embeddings no checkpoint and no later bundle may hold.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.durable import atomic_write
from rankd.features.ids import feature_id
from rankd.store.deletions import DeletionMark, hash_id
from rankd.store.feature_store import FeatureStore
from rankd.store.records import RECORD_KINDS, RecordKind
from rankd_training.config import Config
from rankd_training.online.journal.files import (
    ITEM_ID,
    JournalFiles,
    entry_files,
    scan_entries,
    with_all_columns,
    write_entries,
)
from rankd_training.online.journal.recovery import (
    lost_files,
    read_json,
    read_recovery_state,
    recovery_folder,
    write_json,
)
from rankd_training.online.journal.source import COUNTED_ITEMS

DeletionTimes = dict[
    RecordKind, dict[str, int]
]  # for users and for items, when each was deleted, by the hash of its id

_TIMES_FILE = "deletions.json"
_FEATURE_IDS_FILE = "forgotten.npy"


class _Deletion(NamedTuple):
    """One delete of a user or an item."""

    kind: RecordKind
    id_hash: str
    at: int


def read_deletions(journal: Path) -> DeletionTimes:
    """Return every deletion that a journal's folder knows of. It only reads, so a trainer may be at work there."""
    return _recorded_times_with(journal, _unrecorded_deletions(journal))


def deleted_feature_ids(files: JournalFiles) -> NDArray[np.uint64]:
    """Return the FeatureIDs of all deleted users, in the order of their deletion.

    None is ever dropped from the list, because a refit meets those users again in the data files.
    """
    path = files.folder / _FEATURE_IDS_FILE
    return np.asarray(np.load(path) if path.exists() else [], np.uint64)


async def mark_deletions(store: FeatureStore, deleted: DeletionTimes) -> None:
    """Give the store a mark of each deletion, so that it refuses older writes and events for those ids."""
    await store.deletions.upgrade()
    for kind, times in deleted.items():
        await store.deletions.mark(kind, {id_hash: DeletionMark(at) for id_hash, at in times.items()})


def user_id_namespaces(config: Config) -> set[str]:
    """Return the namespaces in which a user's id is a FeatureID, and so may have an embedding."""
    return {field.namespace for field in config.fields if field.name == config.data.user_id}


def record_deletions(files: JournalFiles, user_namespaces: Collection[str]) -> None:
    """Add the deletions that have just been drained to both lists. This must come before the purge."""
    state = files.state
    aliases = _lost_aliases(files)
    if aliases:
        state.deleted = aliases | state.deleted
        files.commit()
    new = _unrecorded_deletions(files.folder) + [_Deletion("user", hash_id(alias), at) for alias, at in aliases.items()]
    if new:
        write_json(recovery_folder(files.folder) / _TIMES_FILE, _recorded_times_with(files.folder, new))
    if ids := [feature_id(namespace, user) for user in state.deleted for namespace in user_namespaces]:
        all_ids = np.concatenate([deleted_feature_ids(files), np.array(ids, np.uint64)])
        with atomic_write(files.folder / _FEATURE_IDS_FILE) as draft:
            np.save(draft, all_ids)


def purge_deleted_users(files: JournalFiles) -> None:
    """Remove each deleted user's entries up to their deletion, and the entries of their requests that name no user.

    The counters still hold what they did, so each event stays as a `tally`, with only its type, items and times.
    """
    state = files.state
    due = {user: at for user, at in state.deleted.items() if at < state.complete}
    if not due:
        return
    theirs = _before_deletion("user", due) | (pl.col("type").eq_missing("identify") & _before_deletion("data", due))
    requests = scan_entries(*files.paths()).filter(theirs).select("request").unique().drop_nulls().collect()
    names_no_user = pl.col("user").is_null() & pl.col("kind").is_in(["event", "ranking"])
    of_their_requests = (names_no_user & pl.col("request").is_in(requests["request"].implode())).fill_null(False)
    # Their own entries go last, since a run that is killed in between needs them to find the requests again.
    for unwanted in (of_their_requests, theirs):
        for path in (*files.paths(), *lost_files(files).values()):
            _purge_file(path, unwanted)
    state.deleted = {user: at for user, at in state.deleted.items() if user not in due}
    files.commit()


def _purge_file(path: Path, unwanted: pl.Expr) -> None:
    if not scan_entries(path).select(unwanted.any()).collect().item():
        return
    entries = scan_entries(path).collect()
    events = entries.filter(unwanted, pl.col("type") != "identify", kind="event")
    counted_events = events.select("at", "type", "timestamp", items=COUNTED_ITEMS, kind=pl.lit("tally"))
    write_entries(path, pl.concat([entries.filter(~unwanted), with_all_columns(counted_events)]))


def _before_deletion(column: str, deleted: dict[str, int]) -> pl.Expr:
    """Select the entries that name a deleted user in this column, and arrived no later than the deletion."""
    deleted_at = pl.col(column).replace_strict(deleted, default=None, return_dtype=pl.Int64)
    return (pl.col("at") <= deleted_at).fill_null(False)


def _lost_aliases(files: JournalFiles) -> dict[str, int]:
    """Find the anonymous ids that an emptied store could not delete with their user, because it had lost the link."""
    deleted = files.state.deleted
    if not deleted:
        return {}
    links = scan_entries(*lost_files(files).values()).filter(_before_deletion("user", deleted), kind="alias")
    return {alias: deleted[user] for user, alias in links.select("user", "data").collect().iter_rows()}


def _unrecorded_deletions(journal: Path) -> list[_Deletion]:
    """Find the deletions in the batches that are newer than `deletions.json`, in their order."""
    first_batch = read_recovery_state(journal).batches
    new_files = [file for file in entry_files(journal) if file.batch >= first_batch]
    is_tombstone = pl.col("kind").is_in(RECORD_KINDS) & pl.col("data").is_null()
    is_mark = pl.col("kind") == "deletion"  # It has the id's kind in `type`, and its hash in `request`.
    columns = "kind", pl.coalesce("user", ITEM_ID), "type", "request", pl.min_horizontal("timestamp", "at")
    found = []
    for file in sorted(new_files, key=lambda file: (file.batch, file.hour)):
        entries = scan_entries(file.path).filter(is_tombstone | is_mark).sort("at", maintain_order=True)
        with suppress(FileNotFoundError):  # A trainer has just removed the file, and has recorded its deletions before.
            for kind, key, marked_kind, id_hash, at in entries.select(*columns).collect().rows():
                if kind == "deletion":
                    found.append(_Deletion(marked_kind, id_hash, at))
                else:
                    found.append(_Deletion(kind, hash_id(key), at))
    return found


def _recorded_times_with(journal: Path, new: Iterable[_Deletion]) -> DeletionTimes:
    """Read `deletions.json` and add these deletions.

    An id's last deletion wins, and not its latest time, since it may correct one that came through a wrong clock.
    """
    times = read_json(recovery_folder(journal) / _TIMES_FILE, DeletionTimes) or {kind: {} for kind in RECORD_KINDS}
    for kind, id_hash, at in new:
        times[kind][id_hash] = at
    return times


async def delete_again(store: FeatureStore, deleted: DeletionTimes) -> None:
    """Repeat the deletions in a store that was emptied or set back, and so may have taken data for those ids."""
    await mark_deletions(store, deleted)
    for kind in RECORD_KINDS:
        if not deleted[kind]:
            continue
        listings = [store.backend.keys(kind)]
        if kind == "user":  # A user may have a history and no record.
            listings.append(store.backend.keys("click"))
        for pages in listings:
            async for keys in pages:
                for key in keys:
                    if hash_id(key) in deleted[kind]:
                        await store.delete_again(kind, key)
