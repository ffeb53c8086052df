"""Keeping the journal in order when a clock was wrong for a while: the trainer's, the service's, or both."""

import polars as pl

from rankd.clock import HOUR, MINUTE
from rankd.errors import RankdError
from rankd.features.times import format_time
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import STREAMS, decode_lines
from rankd_training.online.journal.files import JournalFiles

_SKEW = HOUR  # an entry may be dated this far after the trainer's clock


def arrivals(now: int, complete: int) -> pl.Expr:
    """The `at` that each drained entry gets in the files.

    One that is dated in the future arrived no later than the next one of its user, or of the items. One that comes
    after its time was closed counts as arriving just then, so that no period misses it.
    """
    sound = pl.when(pl.col("at") <= now + _SKEW).then("at")
    at = sound.fill_null(sound.backward_fill().over("user", pl.col("kind") == "item")).fill_null(now - 1)
    return pl.when(kind="ranking").then(at).otherwise(at.clip(lower_bound=complete))


async def rewind(store: FeatureStore, files: JournalFiles, now: int) -> None:
    """If an earlier run closed time that has not passed yet, open it again from the last real arrival."""
    state = files.state
    if state.complete <= now + MINUTE:
        return
    if (last := files.last_arrival()) > now + _SKEW:
        # Either this clock is wrong now, or all were wrong then. The service's newest entries settle it.
        waiting = decode_lines((await store.read(STREAMS, state.cursor, 1_000_000)).lines)
        if not any(entry.at <= now + _SKEW for entry in waiting):
            raise RankdError(
                f"This machine's clock says {format_time(now)}, and the journal has entries from {format_time(last)}."
                " Nothing is learned until the clock is set right, or the service's agrees with it."
            )
        files.redate(last := min(now, *(entry.at for entry in waiting)) - 1)
    if last + 1 < state.complete:
        state.complete = last + 1
        state.resets = sorted({min(at, state.complete) for at in state.resets})
        state.rewinds.append(state.complete)
        files.commit()
