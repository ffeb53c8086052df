"""`rankd retrain`: drain the journal, and take each model through the periods whose labels are in."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rankd.bundles.versions import ModelsStore
from rankd.clock import HOUR, Clock, read_clock
from rankd.errors import RankdError
from rankd.settings import Settings
from rankd.store import open_store
from rankd_training.config import Config
from rankd_training.fit.checkpoint import Checkpoint, state_folder
from rankd_training.fit.gate import Verdict
from rankd_training.jobs.follower import Follower, Report
from rankd_training.journal.drain import drain
from rankd_training.journal.files import JournalFiles
from rankd_training.journal.reader import earliest_needed, expire
from rankd_training.progress import Progress

_RETRY_SECONDS = 30


def retrain(
    config: Config,
    settings: Settings,
    name: str | None = None,
    progress: Progress | None = None,
    clock: Clock | None = None,
    listener: Callable[[Report], None] | None = None,
) -> list[Report]:
    """Once, in hourly periods and up to the present. Returns a report on each period of each model."""
    with _alone(state_folder(config, settings.state)):
        reports, progress, clock = [], progress or Progress(quiet=True), clock or read_clock(settings.clock)
        for report in _run(config, settings, name, None, progress, clock):
            reports.append(report)
            if listener:
                listener(report)
        return reports


def keep_retraining(
    config: Config, settings: Settings, every: int, name: str | None, progress: Progress
) -> Iterator[Report]:
    """For ever. It reads the config anew for each run, and a run that fails is tried again."""
    clock = read_clock(settings.clock)
    if name:
        config.model_name(name)
    with _alone(state_folder(config, settings.state)):
        while True:
            due, patience = (clock() // every + 1) * every, float("inf")
            try:
                yield from _run(Config(config.path), settings, name, every, progress, clock)
            except (RankdError, OSError) as error:
                progress.say(f"{error} Trying again in {_RETRY_SECONDS} s.")
                patience = time.monotonic() + _RETRY_SECONDS
            while clock() < due and time.monotonic() < patience:
                time.sleep(0.1)


@contextmanager
def _alone(state: Path) -> Iterator[None]:
    state.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(state / "retrain.lock").acquire(timeout=0)
    except Timeout:
        raise RankdError(f"Another `rankd retrain` is running on {state}.") from None
    with lock:
        yield


def _run(
    config: Config, settings: Settings, name: str | None, every: int | None, progress: Progress, clock: Clock
) -> Iterator[Report]:
    names, state = [config.model_name(name)] if name else list(config.models), state_folder(config, settings.state)
    files, window = JournalFiles(state / "journal"), config.data.label_window
    with progress.bar("Draining the journal"):
        if asyncio.run(_drain(config, settings, files, clock)):
            progress.say(
                "The store no longer had all of the journal since the last run (RANKD_JOURNAL_MB, or another"
                " trainer took it). Learning goes on from the store's present contents."
            )
    limit = (files.state.complete // every * every if every else files.state.complete) - window
    needed = limit
    for name in names:
        checkpoint = Checkpoint(state, config, name)
        follower = Follower(config, name, checkpoint, files, ModelsStore(settings.models, clock), clock, progress)
        with checkpoint.lock:
            try:
                yield from follower.follow(every or HOUR, limit)
            except RankdError as error:  # the other models go on
                yield follower.report(Verdict("failed", str(error).rstrip(".")))
        needed = min(needed, follower.place.carried_from)
    oldest = min(files.state.complete - config.retrain.keep_journal, earliest_needed(limit - (every or HOUR), window))
    expire(files, oldest, earliest_needed(needed, window))


async def _drain(config: Config, settings: Settings, files: JournalFiles, clock: Clock) -> bool:
    store = open_store(settings.store, clock, settings.journal_mb)
    try:
        return await drain(store, files, config.counters.fields if config.counters.enabled else ())
    finally:
        await store.close()
