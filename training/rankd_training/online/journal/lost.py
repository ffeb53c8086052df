"""The contents that a store lost when it was emptied. They are set aside until a restore has brought them back."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path

import numpy as np
import polars as pl

from rankd.features import counters
from rankd.features.counters import WIDTH, Ids, States
from rankd.store.ledger import Span, exceeded, overlap, restored_type
from rankd_training.online.journal.files import JournalFiles, entries, read, write
from rankd_training.online.journal.fold import fold
from rankd_training.online.journal.reader import JournalReader
from rankd_training.online.journal.recovery import RecoveryState, recovery_folder

_LOADED = "loaded"  # the kind of the entries that tell how much of each counter came from loads


def lost_files(files: JournalFiles) -> dict[int, Path]:
    """By the moment at which the store was found empty, oldest first."""
    paths = recovery_folder(files.folder).glob("lost-*.parquet")
    return dict(sorted((int(path.stem.removeprefix("lost-")), path) for path in paths))


def set_aside(files: JournalFiles, seen: RecoveryState) -> None:
    """Write what the store held before each time that it was emptied since `seen`."""
    emptied = _emptied(files, seen)
    for moment in (moment for moment in emptied if moment not in lost_files(files)):
        contents = _contents_before(files, moment, dict.fromkeys(files.state.counted, 0) | seen.counted)
        if earlier := list(lost_files(files)):
            # Some of these counts may be the earlier contents', from a load or from a restore that did not finish.
            added = files.scan(earlier[-1], moment).filter(kind="counts")
            restored = added.filter(pl.col("type").is_in(list(map(restored_type, earlier))))
            copies = [at for at in files.state.resets if at not in (*earlier, *emptied)]
            loaded = added.filter(pl.col("type").is_null(), ~pl.col("at").is_in(copies))
            ids, states = _states(restored)
            own = _as_entries("counts", ids, counters.negated(states), moment)
            contents = pl.concat([contents, own, _as_entries(_LOADED, *_states(loaded), moment)])
        if len(contents):
            write(recovery_folder(files.folder) / f"lost-{moment}.parquet", contents)


def lost_counters(lost: Mapping[int, Path], now: int) -> tuple[Ids, States, dict[int, Span]]:
    """The sum of all the lost counters. A load counts only where earlier contents lack the events of its time.

    It also returns the spans of the counters that lose part of a load in this way.
    """
    owed: dict[int, Span] = {}
    ids, states = np.zeros(0, np.uint64), np.zeros((0, WIDTH))
    for path in lost.values():
        alive = read(path).filter(pl.col("at") > now - counters.LIFE)
        own_ids, own = _states(alive.filter(kind="counts"))
        loaded_ids, loaded = _states(alive.filter(kind=_LOADED))
        _, earlier, again = np.intersect1d(ids, loaded_ids, assume_unique=True, return_indices=True)
        twice = overlap(states[earlier], loaded[again])
        earlier, again = earlier[twice], again[twice]
        owed = exceeded(ids[earlier], states[earlier], loaded[again]) | owed
        ids, states = counters.totals(
            np.concatenate([ids, own_ids, loaded_ids[again]]),
            np.concatenate([states, own, counters.negated(loaded[again])]),
        )
    return ids, states, owed


def _emptied(files: JournalFiles, seen: RecoveryState) -> list[int]:
    """The new resets that are not those of a gap, after which the drain copied all that the store held."""
    state = files.state
    new = sorted({at for at in state.resets if at > seen.reset})
    if state.cursor is None or state.cursor.epoch == seen.epoch:
        return []
    if state.gaps == seen.gaps:
        return new
    # A copy dates every counter at the moment of its reset.
    emptied = [at for at in new if files.scan(at, at + 1).filter(kind="counts").head(1).collect().is_empty()]
    return emptied or (new[:1] if seen.epoch else [])


def _contents_before(files: JournalFiles, moment: int, counted: dict[str, int]) -> pl.DataFrame:
    """`counted` tells since when that store counted by each field. The state's is the new store's by now."""
    files = copy(files)
    files.state = files.state.model_copy(update={"counted": counted})
    reader = JournalReader(files)
    reader.move_to(moment - 1)
    reader.save()
    last = files.scan(moment - 1, moment).filter(pl.col("kind") != "ranking")
    return fold(pl.concat([read(files.snapshot(moment - 1)), last]).collect(), counted, moment)


def _states(counts: pl.LazyFrame) -> tuple[Ids, States]:
    found = counts.select(pl.col("request").cast(pl.UInt64), pl.col("state").list.to_array(WIDTH)).collect()
    return counters.totals(found["request"].to_numpy(), found["state"].to_numpy().reshape(-1, WIDTH))


def _as_entries(kind: str, ids: Ids, states: States, at: int) -> pl.DataFrame:
    frame = pl.DataFrame({"request": pl.Series(ids).cast(pl.String), "state": states})
    return entries(frame.with_columns(pl.col("state").arr.to_list(), kind=pl.lit(kind), at=pl.lit(at)))
