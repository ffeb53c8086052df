"""Keeping the journal in order after a clock was wrong for a while: the service's, the trainer's, or both.

`repair_arrivals` mends the entries that are being drained. `rewind_watermark` mends what earlier drains have written.
"""

import polars as pl

from rankd.clock import HOUR, MINUTE
from rankd.errors import RankdError
from rankd.features.times import format_time
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import STREAMS, decode_lines
from rankd.store.records import RECORD_KINDS
from rankd_training.online.journal.files import ITEM_ID, JournalFiles, entry_files, scan_entries, write_entries

_TOLERANCE = HOUR  # an entry that is dated further than this after the trainer's clock is from the future
_PROBE_BYTES = 1_000_000  # how much of each stream is read to learn what the service's clock says


def repair_arrivals(entries: pl.DataFrame, now: int, watermark: int) -> pl.DataFrame:
    """Give drained entries the `at` that they will have in the files. They must be in the order of their streams.

    The streams' order is right whatever the clock said, so the entries that follow a wrong one show when it arrived.
    """
    entries = _with_writes_in_order(entries, now)
    # An entry from the future arrived no later than its user's next entry, or for an item, than the next item's.
    plausible = pl.when(pl.col("at") <= now + _TOLERANCE).then("at")
    following = plausible.backward_fill().over("user", pl.col("kind") == "item")
    at = plausible.fill_null(following).fill_null(now - 1)
    # An entry from behind the watermark counts as arriving at the watermark, so that no period misses it.
    return entries.with_columns(at=pl.when(kind="ranking").then(at).otherwise(at.clip(lower_bound=watermark)))


def _with_writes_in_order(entries: pl.DataFrame, now: int) -> pl.DataFrame:
    """Date each write no later than the next write to its record, so that sorting by time keeps the last one last.

    A write from the future is also dated before now, and before its user's next event.
    """
    at = pl.col("at")
    is_write = pl.col("kind").is_in(RECORD_KINDS)
    from_future = is_write & (at > now + _TOLERANCE)
    record = pl.col("user"), pl.when(kind="item").then(ITEM_ID)
    if entries.select(from_future.any()).item():
        following = pl.when(pl.col("kind") != "ranking").then(at).fill_null(now).cum_min(reverse=True).over(record)
        entries = entries.with_columns(at=pl.when(from_future).then(following.clip(upper_bound=now) - 1).otherwise(at))
    writes = entries.select("at", "kind", "user", "items").with_row_index().filter(is_write)
    ordered = writes.select(at.cum_min(reverse=True).over(record)).to_series()
    return entries.with_columns(entries["at"].clone().scatter(writes["index"], ordered))


async def rewind_watermark(store: FeatureStore, files: JournalFiles, now: int) -> None:
    """If an earlier drain left the watermark in the future, set it back to just after the last real arrival."""
    state = files.state
    if state.complete <= now + MINUTE:
        return
    last = files.last_arrival()
    if last > now + _TOLERANCE:
        # Either this clock is wrong now, or all clocks were wrong then. The service's undrained entries tell which.
        waiting = decode_lines((await store.read(STREAMS, state.cursor, _PROBE_BYTES)).lines)
        if not any(entry.at <= now + _TOLERANCE for entry in waiting):
            raise RankdError(
                f"This machine's clock says {format_time(now)}, and the journal has entries from {format_time(last)}."
                " Nothing is learned until the clock is set right, or the service's agrees with it."
            )
        last = min(now, *(entry.at for entry in waiting)) - 1
        _redate_files(files, last)
    if last + 1 < state.complete:
        state.complete = last + 1
        state.resets = sorted({min(at, state.complete) for at in state.resets})
        state.rewinds.append(state.complete)
        files.commit()


def _redate_files(files: JournalFiles, moment: int) -> None:
    """Rewrite the files so that the entries from after a moment count as arriving at it.

    The old files are removed only after the commit, so a run that is killed here may repeat some entries.
    """
    state = files.state
    later = [file.path for file in entry_files(files.folder) if file.hour + HOUR > moment]
    for path in later:
        files.add(scan_entries(path).with_columns(pl.col("at").clip(upper_bound=moment)).collect())
    if state.start > moment:
        write_entries(files.snapshot(moment), scan_entries(files.snapshot(state.start)).collect())
        state.start = moment
    state.resets = sorted({min(at, moment) for at in state.resets})
    files.commit()
    for path in [*later, *(files.snapshot(at) for at in files.snapshots() if at > moment)]:
        path.unlink()
