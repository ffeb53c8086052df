"""Removing deleted users from the journal's files."""

import polars as pl

from rankd.durable import remove_drafts
from rankd_training.online.journal.deletions import remember_deletions
from rankd_training.online.journal.files import JournalFiles, entries, read, write
from rankd_training.online.journal.lost import lost_files, set_aside
from rankd_training.online.journal.recovery import RecoveryState, read_seen, recovery_folder, write_seen
from rankd_training.online.journal.source import COUNTED_ITEMS


def purge(files: JournalFiles) -> None:
    """It follows every drain. What must outlast the store is kept first."""
    state, seen = files.state, read_seen(files.folder)
    recovery_folder(files.folder).mkdir(exist_ok=True)
    remove_drafts(recovery_folder(files.folder))
    set_aside(files, seen)
    aliases = _lost_aliases(files)
    remember_deletions(files.folder, aliases)
    epoch = state.cursor.epoch if state.cursor else None
    write_seen(
        files.folder, RecoveryState(state.batches, epoch, state.gaps, max([seen.reset, *state.resets]), state.counted)
    )
    if aliases:
        state.deleted = aliases | state.deleted
        files.commit()
    _remove_users(files)


def _lost_aliases(files: JournalFiles) -> dict[str, int]:
    """The anonymous ids of deleted users that the store could not delete, because it had lost the link."""
    deleted = files.state.deleted
    if not deleted:
        return {}
    links = read(*lost_files(files).values()).filter(_covered("user", deleted), kind="alias").select("user", "data")
    return {alias: deleted[user] for user, alias in links.collect().iter_rows()}


def _remove_users(files: JournalFiles) -> None:
    """All up to each user's delete, and what names no user but is of one of their requests.

    Counters still hold what they did, so each event stays as a `tally` of its items and times alone.
    """
    state = files.state
    if not (due := {user: at for user, at in state.deleted.items() if at < state.complete}):
        return
    theirs = _covered("user", due) | (pl.col("type").eq_missing("identify") & _covered("data", due))
    requests = read(*files.paths()).filter(theirs).select("request").unique().drop_nulls()
    unnamed = pl.col("user").is_null() & pl.col("kind").is_in(["event", "ranking"])
    of_request = (unnamed & pl.col("request").is_in(requests.collect()["request"].implode())).fill_null(False)
    for gone in (of_request, theirs):  # in this order, since a run that is killed in between must find the requests
        for path in (*files.paths(), *lost_files(files).values()):
            if read(path).select(gone.any()).collect().item():
                frame = read(path).collect()
                counted = frame.filter(gone, pl.col("type") != "identify", kind="event")
                tallies = counted.select("at", "type", "timestamp", items=COUNTED_ITEMS, kind=pl.lit("tally"))
                write(path, pl.concat([frame.filter(~gone), entries(tallies)]))
    state.deleted = {user: at for user, at in state.deleted.items() if user not in due}
    files.commit()


def _covered(column: str, due: dict[str, int]) -> pl.Expr:
    return (pl.col("at") <= pl.col(column).replace_strict(due, default=None, return_dtype=pl.Int64)).fill_null(False)
