"""Compaction: reducing entries to a snapshot, which is the fewest entries that give the same contents of a store.

Snapshots keep the cost of reading a period from growing with the periods before it, and let old files be removed.
"""

import polars as pl

from rankd.clock import DAY
from rankd.features import counters
from rankd.features.schema import CLICK, IMPRESSION, MAX_IMPRESSIONS
from rankd.store.aliases import MAX_ALIASES
from rankd.store.history import HISTORY_TTL, IMPRESSION_TTL, ITEM_END
from rankd_training.online.journal.files import (
    ITEM_ID,
    NO_ENTRIES,
    JournalFiles,
    scan_entries,
    with_all_columns,
    write_entries,
)
from rankd_training.online.journal.source import JournalSource, history_entries
from rankd_training.samples.counters import BatchCounters
from rankd_training.samples.histories import HISTORY_LIMIT


class RollingSnapshot:
    """What the store held just before `moment`, as compacted `entries` in memory. It is cheap to move forward."""

    def __init__(self, files: JournalFiles, counted: dict[str, int] | None = None) -> None:
        """`counted` says since when each item field has had counters, if that is not as the journal's state says."""
        self._files = files
        self._counted = counted
        self.moment = 0
        self.entries = NO_ENTRIES

    def move_to(self, moment: int) -> None:
        """Start from the latest of this snapshot, a saved one and a reset, and compact the entries since, by hours."""
        files = self._files
        counted = files.state.counted if self._counted is None else self._counted
        if moment < self.moment:
            self.moment, self.entries = 0, NO_ENTRIES
        saved = max((at for at in files.snapshots() if at <= moment), default=0)
        if saved > self.moment:
            self.moment, self.entries = saved, scan_entries(files.snapshot(saved)).collect()
        reset = max((at for at in files.state.resets if at <= moment), default=0)
        if reset > self.moment:
            self.moment, self.entries = reset, NO_ENTRIES
        for start, end in files.hours(self.moment, moment):
            if len(new := read_changes(files, start, end)):
                self.entries = compact(pl.concat([self.entries, new]), counted, end)
        self.moment = moment

    def save(self) -> None:
        """Write the snapshot to the journal's folder, so that a later run can start from it."""
        if self.moment and self.moment not in self._files.snapshots():
            write_entries(self._files.snapshot(self.moment), self.entries)


def expire(files: JournalFiles, before: int, *needed: int) -> None:
    """Compact the whole days before a moment into the oldest snapshot, and remove their files.

    Other snapshots are removed too, except the last one up to each `needed` moment.
    """
    state = files.state
    start = before // DAY * DAY
    if start > state.start and any(files.hours(state.start, start)):
        snapshot = RollingSnapshot(files)
        snapshot.move_to(start)
        snapshot.save()
        state.start = start
        state.resets = [at for at in state.resets if at > start]
        files.commit()
    files.remove_old(needed)


def read_changes(files: JournalFiles, start: int, end: int) -> pl.DataFrame:
    """Read the entries of a span that changed the store, which are all but the rankings, in the order of arrival."""
    entries = files.scan(start, end).with_columns(scores=pl.lit(None, pl.String))  # Only rankings have scores.
    return entries.filter(pl.col("kind") != "ranking").collect().sort("at", maintain_order=True)


def compact(entries: pl.DataFrame, counted: dict[str, int], now: int) -> pl.DataFrame:
    """Reduce entries, in the order of arrival, to what a store holds of them at `now`, with its limits and TTLs."""
    rest = _histories(entries, now), _aliases(entries, now), _counters(entries, counted, now)
    return pl.concat([_records(entries), *map(with_all_columns, rest)])


def _records(entries: pl.DataFrame) -> pl.DataFrame:
    """Keep the last write of each user and item, unless it is a delete."""
    writes = entries.filter(pl.col("kind").is_in(["user", "item"]))
    return writes.filter(pl.struct("user", item=ITEM_ID).is_last_distinct()).drop_nulls("data")


def _histories(entries: pl.DataFrame, now: int) -> pl.DataFrame:
    """Keep as many of the latest events of each type as a store does, for each user whose history has not expired."""
    shown = pl.col("type") == IMPRESSION
    last_acted = pl.when(~shown).then("arrival").max().over("user")
    alive = pl.when(shown).then(pl.col("arrival") > now - IMPRESSION_TTL).otherwise(last_acted > now - HISTORY_TTL)
    kept = history_entries(entries).filter(alive)
    if len(kept) and kept["user"].unique_counts().max() > MAX_IMPRESSIONS:  # type: ignore[operator]
        newer = pl.int_range(pl.len()).reverse().over("user", "type", order_by=["time", pl.col("item") + ITEM_END])
        kept = kept.filter(newer < HISTORY_LIMIT)
    return kept.with_columns(pl.col("type").replace(CLICK, None)).select(
        "type", "user", "data", kind=pl.lit("history"), at="arrival", timestamp="time", items=pl.concat_list("item")
    )


def _aliases(entries: pl.DataFrame, now: int) -> pl.DataFrame:
    """Keep each user's latest links to anonymous ids, unless they have expired."""
    links = entries.filter(pl.col("kind").is_in(["event", "alias"]), type="identify").drop_nulls(["user", "data"])
    links = links.unique(["user", "data"], keep="last", maintain_order=True)
    alive = pl.max("at").over("user") > now - 2 * HISTORY_TTL
    newer = pl.int_range(pl.len()).reverse().over("user")
    return links.filter(alive, newer < MAX_ALIASES).select("at", "user", "type", "data", kind=pl.lit("alias"))


def _counters(entries: pl.DataFrame, counted: dict[str, int], now: int) -> pl.DataFrame:
    """Sum the events and the earlier `counts` entries to one `counts` entry for each counter that has not expired."""
    source = JournalSource(entries, counted)
    ids, changed_at, states = BatchCounters(source, source.ids(), tuple(counted)).totals()
    totals = pl.DataFrame({"id": ids, "state": states, "at": changed_at}).filter(pl.col("at") > now - counters.TTL)
    return totals.select(
        "at", pl.col("state").arr.to_list(), kind=pl.lit("counts"), request=pl.col("id").cast(pl.String)
    )
