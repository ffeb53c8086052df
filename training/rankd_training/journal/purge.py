"""Removing deleted users from the journal's files."""

import polars as pl

from rankd_training.journal.files import JournalFiles, entries, write

_IDENTIFY = pl.col("type") == "identify"


def purge(files: JournalFiles) -> None:
    """All up to each user's delete, also under the anonymous ids that were joined to theirs.

    Counters still hold what they did, so each impression and click stays as a `tally` of its items and times alone.
    """
    state = files.state
    if not (due := {user: at for user, at in state.deleted.items() if at < state.complete}):
        return
    joined = files.scan(0, state.complete).filter(_IDENTIFY, _covered("user", due)).select("data", "user").collect()
    due |= {alias: max(due[user], due.get(alias, 0)) for alias, user in joined.iter_rows()}
    state.deleted = due | {user: at for user, at in state.deleted.items() if at >= state.complete}
    files.commit()  # the files are about to lose who the aliases were
    theirs = _covered("user", due) | (_IDENTIFY & _covered("data", due)).fill_null(False)
    requests: set[str] = set()
    for path in files.paths():
        # An event that names no user is still theirs if its request is.
        found = pl.scan_parquet(path, glob=False).filter(theirs).select(pl.col("request").unique()).collect()
        requests.update(found["request"].drop_nulls())
        by_request = pl.col("user").is_null() & (pl.col("kind") == "event") & pl.col("request").is_in(requests)
        gone = theirs | by_request.fill_null(False)
        if len(found) or (requests and pl.scan_parquet(path, glob=False).select(gone.any()).collect().item()):
            frame = pl.read_parquet(path, glob=False)
            counted = frame.filter(gone, pl.col("type").is_in(["impression", "click"]))
            tallies = counted.select("at", "type", "items", "timestamp", kind=pl.lit("tally"))
            write(path, pl.concat([frame.filter(~gone), entries(tallies)]))
    state.deleted = {user: at for user, at in state.deleted.items() if at >= state.complete}
    files.commit()


def _covered(column: str, due: dict[str, int]) -> pl.Expr:
    return (pl.col("at") <= pl.col(column).replace_strict(due, default=None, return_dtype=pl.Int64)).fill_null(False)
