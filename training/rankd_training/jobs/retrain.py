"""`rankd retrain`: drain the journal, and take each model through the periods whose labels are in."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from polars.exceptions import PolarsError

from rankd.bundles.remote import open_models
from rankd.clock import HOUR, Clock, read_clock
from rankd.errors import RankdError, reason_of
from rankd.settings import Settings
from rankd.store import open_store
from rankd_training.config import Config
from rankd_training.fit.checkpoint import Checkpoint
from rankd_training.fit.gate import Verdict
from rankd_training.jobs.follower import Follower, Report
from rankd_training.journal.announce import announce
from rankd_training.journal.drain import drain, is_filling
from rankd_training.journal.files import JournalFiles
from rankd_training.journal.rates import tally_clicks
from rankd_training.journal.reader import earliest_needed, expire
from rankd_training.progress import Progress
from rankd_training.state import State

_RETRY_SECONDS, _LOOK_SECONDS = 10, 5


def retrain(
    config: Config,
    settings: Settings,
    name: str | None = None,
    progress: Progress | None = None,
    clock: Clock | None = None,
    listener: Callable[[Report], None] | None = None,
) -> list[Report]:
    """Once, in hourly periods and up to the present. Returns a report on each period of each model."""
    with _alone(state := State(config, settings.state)):
        reports, progress, clock = [], progress or Progress(quiet=True), clock or read_clock(settings.clock)
        for report in _run(config, settings, state, name, None, progress, clock):
            reports.append(report)
            if listener:
                listener(report)
        return reports


def keep_retraining(
    config: Config, settings: Settings, every: int, name: str | None, progress: Progress
) -> Iterator[Report]:
    """For ever. It reads the config anew for each run, tries again after a failure, and drains a filling store."""
    clock = read_clock(settings.clock)
    if name:
        config.model_name(name)
    with _alone(state := State(config, settings.state)):
        while True:
            due = (clock() // every + 1) * every
            try:
                yield from _run(config := Config(config.path), settings, state, name, every, progress, clock)
                files, looked = JournalFiles(state.folder / "journal"), time.monotonic()
                while due - every <= clock() < due:
                    time.sleep(0.1)
                    if time.monotonic() > looked + _LOOK_SECONDS:
                        asyncio.run(_drain(config, settings, state, files, clock, progress, if_filling=True))
                        looked = time.monotonic()
            except Exception as error:  # whatever happened once, the loop must go on
                progress.say(f"{reason_of(error)}. Trying again in {_RETRY_SECONDS} s.")
                time.sleep(_RETRY_SECONDS)


@contextmanager
def _naming_damage(files: JournalFiles) -> Iterator[None]:
    try:
        yield
    except PolarsError:
        files.check()
        raise


@contextmanager
def _alone(state: State) -> Iterator[None]:
    state.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(state.folder / "retrain.lock").acquire(timeout=0)
    except Timeout:
        raise RankdError(f"Another `rankd retrain` is running on {state.folder}.") from None
    with lock:
        yield


def _run(
    config: Config,
    settings: Settings,
    state: State,
    name: str | None,
    every: int | None,
    progress: Progress,
    clock: Clock,
) -> Iterator[Report]:
    names = [config.model_name(name)] if name else list(config.models)
    state.pull()
    files, window = JournalFiles(state.folder / "journal"), config.data.label_window
    with progress.bar("Draining the journal"):
        asyncio.run(_drain(config, settings, state, files, clock, progress))
    limit = (files.state.complete // every * every if every else files.state.complete) - window
    needed, models = limit, open_models(settings.models, clock)
    for name in names:
        checkpoint = Checkpoint(state.folder, config, name)
        follower = Follower(config, name, checkpoint, files, models, clock, progress)
        with checkpoint.lock:
            try:
                with _naming_damage(files):
                    for report in follower.follow(every or HOUR, limit):
                        state.push()
                        yield report
            except Exception as error:  # the other models go on
                yield follower.report(Verdict("failed", reason_of(error)))
        needed = min(needed, follower.place.carried_from)
    with suppress(PolarsError):  # the models' reports have named the damaged file
        tally_clicks(models, files, limit, config)
    # By the entries' own time, so that a trainer whose clock is ahead removes nothing.
    lags = [0, *(late - window for late in config.late_windows())]
    oldest = min(
        files.newest() - config.retrain.keep_journal, earliest_needed(limit - (every or HOUR) - lags[-1], window)
    )
    with _naming_damage(files):
        expire(files, oldest, *(earliest_needed(needed - lag, window) for lag in lags))
    state.push()


async def _drain(
    config: Config,
    settings: Settings,
    state: State,
    files: JournalFiles,
    clock: Clock,
    progress: Progress,
    *,
    if_filling: bool = False,
) -> None:
    store, gaps = open_store(settings.store, clock, settings.journal_mb), files.state.gaps
    try:
        if not if_filling or await is_filling(store, files, settings.journal_mb):
            with _naming_damage(files):
                await announce(store, config)
                await drain(store, files, config.counted(), state.push)
    finally:
        await store.close()
    if files.state.gaps > gaps:
        progress.say(
            "The store had dropped part of the journal: it was over RANKD_JOURNAL_MB, or another trainer took it."
            " Learning goes on from what is there."
        )
