"""Removing deleted users from the journal's files."""

import polars as pl

from rankd_training.journal.files import JournalFiles, entries, read, write


def purge(files: JournalFiles) -> None:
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
        for path in files.paths():
            if read(path).select(gone.any()).collect().item():
                frame = read(path).collect()
                counted = frame.filter(gone, pl.col("type") != "identify", kind="event")
                tallies = counted.select("at", "type", "items", "timestamp", kind=pl.lit("tally"))
                write(path, pl.concat([frame.filter(~gone), entries(tallies)]))
    state.deleted = {user: at for user, at in state.deleted.items() if user not in due}
    files.commit()


def _covered(column: str, due: dict[str, int]) -> pl.Expr:
    return (pl.col("at") <= pl.col(column).replace_strict(due, default=None, return_dtype=pl.Int64)).fill_null(False)
