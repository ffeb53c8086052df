"""What the journal's files remember of deleted users and items: a hash of the id, and the time.

It outlasts the store, so that no load or restore brings them back.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import polars as pl

from rankd.store.deletions import DeletionMark, hashed
from rankd.store.feature_store import FeatureStore
from rankd.store.records import KINDS, Kind
from rankd_training.online.journal.files import read
from rankd_training.online.journal.recovery import read_json, read_seen, recovery_folder, write_json

Deleted = dict[Kind, dict[str, int]]


def _path(journal: Path) -> Path:
    return recovery_folder(journal) / "deletions.json"


def _recent(journal: Path) -> list[tuple[Kind, str, int]]:
    """Those in the files that have come since the last were remembered, in their order."""
    since, found = read_seen(journal).batches, []
    is_record = pl.col("kind").is_in(KINDS)
    for path in sorted(journal.glob("????-??-??T??_????????.parquet"), key=lambda path: (path.stem[14:], path)):
        if int(path.stem[14:]) < since:
            continue
        deletions = read(path).filter((is_record & pl.col("data").is_null()) | (pl.col("kind") == "deletion"))
        with suppress(FileNotFoundError):  # a trainer has just removed it, and had remembered it before
            for kind, key, type, digest, at in (
                deletions.sort("at", maintain_order=True)
                .select("kind", pl.coalesce("user", pl.col("items").list.first()), "type", "request", _TIME)
                .collect()
                .rows()
            ):
                found.append((type, digest, at) if kind == "deletion" else (kind, hashed(key), at))
    return found


_TIME = pl.min_horizontal("timestamp", "at")


def _known(journal: Path, recent: Iterable[tuple[Kind, str, int]]) -> Deleted:
    """The last entry holds, not the latest time, since it may correct one that came through a wrong clock."""
    deleted = read_json(_path(journal), Deleted) or {kind: {} for kind in KINDS}
    for kind, digest, at in recent:
        deleted[kind][digest] = at
    return deleted


def read_deletions(journal: Path) -> Deleted:
    """It only reads, so a trainer may be at work in the folder."""
    return _known(journal, _recent(journal))


def remember_deletions(journal: Path, users: dict[str, int]) -> None:
    """Those in the new files, and of these users."""
    if recent := [*_recent(journal), *(("user", hashed(user), at) for user, at in users.items())]:
        write_json(_path(journal), _known(journal, recent))


async def mark_deletions(store: FeatureStore, deleted: Deleted) -> None:
    await store.deletions.upgrade()
    for kind, times in deleted.items():
        await store.deletions.mark(kind, {digest: DeletionMark(at) for digest, at in times.items()})
