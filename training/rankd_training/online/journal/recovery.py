"""The journal's `recovery` folder, which holds what `rankd restore` needs once a store has been emptied.

When a drain finds that the store was emptied, what it held before is set aside as `lost-<moment>.parquet`. Expiry never
touches that file, and it stays until a restore has brought its contents back. `seen.json` says how far the folder is up
to date.
"""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from rankd.durable import atomic_write, remove_temporary_files
from rankd.errors import RankdError
from rankd.features import counters
from rankd.features.counters import WIDTH, Ids, States
from rankd.store.backfill.counter_ledger import Span, owed_spans, restore_entry_type, spans_overlap
from rankd_training.online.journal.compaction import RollingSnapshot, compact, read_changes
from rankd_training.online.journal.files import JournalFiles, scan_entries, with_all_columns, write_entries

_STATE_FILE = "seen.json"
_LOADED = "loaded"  # the kind of a lost file's entries that tell how much of each counter came from loads


class RecoveryState(msgspec.Struct):
    """The journal's state when the recovery folder was last brought up to date."""

    batches: int = 0
    epoch: str | None = None  # the store's; it changes when the store is emptied
    gaps: int = 0
    reset: int = 0  # the moment of the last reset
    counted: dict[str, int] = {}


def recovery_folder(journal: Path) -> Path:
    return journal / "recovery"


def read_recovery_state(journal: Path) -> RecoveryState:
    return read_json(recovery_folder(journal) / _STATE_FILE, RecoveryState) or RecoveryState()


def mark_recovery_up_to_date(files: JournalFiles) -> None:
    """Note that the folder has the lost contents and the deletions of every batch so far."""
    state = files.state
    epoch = state.cursor.epoch if state.cursor else None
    last_reset = max([read_recovery_state(files.folder).reset, *state.resets])
    seen = RecoveryState(state.batches, epoch, state.gaps, last_reset, state.counted)
    write_json(recovery_folder(files.folder) / _STATE_FILE, seen)


def lost_files(files: JournalFiles) -> dict[int, Path]:
    """List the files of lost contents by the moment at which the store was found empty, oldest first."""
    paths = recovery_folder(files.folder).glob("lost-*.parquet")
    return dict(sorted((int(path.stem.removeprefix("lost-")), path) for path in paths))


def set_aside_lost_contents(files: JournalFiles) -> None:
    """Write a file of lost contents for each time that the store was emptied since the folder was last up to date."""
    seen = read_recovery_state(files.folder)
    folder = recovery_folder(files.folder)
    folder.mkdir(exist_ok=True)
    remove_temporary_files(folder)
    # By now the journal's state tells since when the new store has counted each field, and not the old one.
    counted = dict.fromkeys(files.state.counted, 0) | seen.counted
    emptied = _moments_emptied(files, seen)
    for moment in emptied:
        if moment in (earlier := lost_files(files)):
            continue
        contents = _contents_before(files, moment, counted)
        if earlier:
            contents = pl.concat([contents, _counter_corrections(files, moment, list(earlier), emptied)])
        if len(contents):
            write_entries(folder / f"lost-{moment}.parquet", contents)


def lost_counters(lost: Mapping[int, Path], now: int) -> tuple[Ids, States, dict[int, Span]]:
    """Sum the counters of all the lost files.

    A load is left out of a counter where an earlier file has events of the same time, which would else count twice.
    That load may also have held other events. The third result has the span of the earlier events for each counter
    where it did, so that the restore can load the rest again.
    """
    owed: dict[int, Span] = {}
    ids, states = np.zeros(0, np.uint64), np.zeros((0, WIDTH))
    for path in lost.values():
        alive = scan_entries(path).filter(pl.col("at") > now - counters.TTL)
        new_ids, new_states = _sum_counters(alive.filter(kind="counts"))
        loaded_ids, loaded = _sum_counters(alive.filter(kind=_LOADED))
        _, in_earlier, in_loaded = np.intersect1d(ids, loaded_ids, assume_unique=True, return_indices=True)
        counted_twice = spans_overlap(states[in_earlier], loaded[in_loaded])
        in_earlier, in_loaded = in_earlier[counted_twice], in_loaded[counted_twice]
        owed = owed_spans(ids[in_earlier], states[in_earlier], loaded[in_loaded]) | owed
        ids, states = counters.sum_by_id(
            np.concatenate([ids, new_ids, loaded_ids[in_loaded]]),
            np.concatenate([states, new_states, counters.negated(loaded[in_loaded])]),
        )
    return ids, states, owed


def read_json[T](path: Path, kind: type[T]) -> T | None:
    """Read one of the folder's JSON files, or return None if it does not exist."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except msgspec.MsgspecError:
        raise RankdError(f"{path} is damaged; put it back from a backup of the journal's folder.") from None


def write_json(path: Path, value: object) -> None:
    """Write one of the folder's JSON files atomically."""
    with atomic_write(path) as draft:
        draft.write_bytes(msgspec.json.encode(value))


def _moments_emptied(files: JournalFiles, seen: RecoveryState) -> list[int]:
    """Find the new resets at which the store was emptied. The others follow a gap, and start from a full copy of it."""
    state = files.state
    new = sorted({at for at in state.resets if at > seen.reset})
    if state.cursor is None or state.cursor.epoch == seen.epoch:
        return []
    if state.gaps == seen.gaps:
        return new
    # A copy can be told by its counters, which are all dated at the moment of its reset.
    emptied = [at for at in new if files.scan(at, at + 1).filter(kind="counts").head(1).collect().is_empty()]
    return emptied or (new[:1] if seen.epoch else [])


def _contents_before(files: JournalFiles, moment: int, counted: dict[str, int]) -> pl.DataFrame:
    """Compact all that arrived before a reset. A snapshot at the reset itself would be empty."""
    snapshot = RollingSnapshot(files, counted)
    snapshot.move_to(moment - 1)
    snapshot.save()
    return compact(pl.concat([snapshot.entries, read_changes(files, moment - 1, moment)]), counted, moment)


def _counter_corrections(files: JournalFiles, moment: int, earlier: list[int], emptied: list[int]) -> pl.DataFrame:
    """Make the entries that keep a lost file from repeating the counts of the `earlier` lost files.

    What an unfinished restore had brought back is subtracted. What came from loads is noted, for `lost_counters`.
    """
    added = files.scan(earlier[-1], moment).filter(kind="counts")
    copies = [at for at in files.state.resets if at not in (*earlier, *emptied)]
    restored_ids, restored = _sum_counters(added.filter(pl.col("type").is_in(list(map(restore_entry_type, earlier)))))
    loaded_ids, loaded = _sum_counters(added.filter(pl.col("type").is_null(), ~pl.col("at").is_in(copies)))
    subtracted = _counter_entries("counts", restored_ids, counters.negated(restored), moment)
    return pl.concat([subtracted, _counter_entries(_LOADED, loaded_ids, loaded, moment)])


def _sum_counters(entries: pl.LazyFrame) -> tuple[Ids, States]:
    found = entries.select(pl.col("request").cast(pl.UInt64), pl.col("state").list.to_array(WIDTH)).collect()
    return counters.sum_by_id(found["request"].to_numpy(), found["state"].to_numpy().reshape(-1, WIDTH))


def _counter_entries(kind: str, ids: Ids, states: States, at: int) -> pl.DataFrame:
    frame = pl.DataFrame({"request": pl.Series(ids).cast(pl.String), "state": states})
    return with_all_columns(frame.with_columns(pl.col("state").arr.to_list(), kind=pl.lit(kind), at=pl.lit(at)))
