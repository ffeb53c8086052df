"""`rankd retrain`: drain the journal, and take each model through the periods whose labels are in."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout
from polars.exceptions import PolarsError

from rankd.clock import HOUR, Clock
from rankd.errors import RankdError, StoreUnavailable, reason_of
from rankd.settings import Settings
from rankd_training.config import Config
from rankd_training.online.checkpoint import forget_everywhere
from rankd_training.online.gate import Verdict
from rankd_training.online.journal.click_rates import tally_clicks
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.forgotten import forgotten_ids
from rankd_training.online.journal.compaction import expire
from rankd_training.online.journal.reader import earliest_needed
from rankd_training.online.periods import JournalPeriods
from rankd_training.online.project import Project, naming_damage
from rankd_training.online.retrainer import Report, Retrainer
from rankd_training.progress import Progress

_RETRY_SECONDS, _LOOK_SECONDS, _SECONDS_BETWEEN_DRAINS = 10, 5, 15


def retrain(
    config: Config,
    settings: Settings,
    name: str | None = None,
    progress: Progress | None = None,
    clock: Clock | None = None,
    listener: Callable[[Report], None] | None = None,
    *,
    take_over: bool = False,
) -> list[Report]:
    """Once, in hourly periods and up to the present. Returns a report on each period of each model."""
    reports, project = [], Project(config, settings, progress, clock)
    with _alone(project), project.leased(until_next_run=True, take_over=take_over):
        for report in _run(project, name, None):
            reports.append(report)
            if listener:
                listener(report)
    return reports


def keep_retraining(
    config: Config, settings: Settings, every: int, name: str | None, progress: Progress, *, take_over: bool = False
) -> Generator[Report]:
    """For ever. It reads the config anew for each run, tries again after a failure, and drains a filling store."""
    project = Project(config, settings, progress)
    if name:
        config.model_name(name)
    with _alone(project), ExitStack() as lease:
        while True:
            try:
                lease.enter_context(project.leased(every, take_over=take_over))
                break
            except StoreUnavailable as error:  # another store or another trainer is not worth waiting for
                _pause(progress, error)
        while True:
            due = (project.clock() // every + 1) * every
            try:
                project.config = Config(config.path)
                yield from _run(project, name, every)
                _wait(project, due, every)
            except Exception as error:  # whatever happened once, the loop must go on
                _pause(progress, error)


def _wait(project: Project, due: int, every: int) -> None:
    """Until the next run is due, or the clock is set back. Meanwhile a store that is filling is drained."""
    next_look = time.monotonic() + _LOOK_SECONDS
    while due - every <= project.clock() < due:
        time.sleep(0.1)
        if time.monotonic() > next_look:
            if filling := project.is_filling():
                with project.journal() as files:
                    project.drain(files)
            next_look = time.monotonic() + (_SECONDS_BETWEEN_DRAINS if filling else _LOOK_SECONDS)


def _pause(progress: Progress, error: Exception) -> None:
    progress.say(f"{reason_of(error)}. Trying again in {_RETRY_SECONDS} s.")
    time.sleep(_RETRY_SECONDS)


@contextmanager
def _alone(project: Project) -> Iterator[None]:
    (folder := project.state.folder).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "retrain.lock").acquire(timeout=0)
    except Timeout:
        raise RankdError(f"Another `rankd retrain` is running on {folder}.") from None
    with lock:
        yield


def _run(project: Project, name: str | None, every: int | None) -> Iterator[Report]:
    config, window = project.config, project.config.data.label_window
    names = [config.model_name(name)] if name else list(config.models)
    with project.journal() as files:
        with project.progress.bar("Draining the journal"):
            project.drain(files)
        _forget_deleted_users(project, files)
        needed = limit = (files.state.complete // every * every if every else files.state.complete) - window
        for name in names:
            follower = Retrainer(project, name, files, JournalPeriods(config, files, every or HOUR, limit))
            try:
                with naming_damage(files):
                    for report in follower.follow():
                        project.state.push()
                        yield report
            except Exception as error:  # the other models go on
                project.confirm_lease()
                yield follower.report(Verdict("failed", reason_of(error)))
            needed = min(needed, follower.place.carried_from)
        with suppress(PolarsError):  # the models' reports have named the damaged file
            tally_clicks(project.models, files, limit, config)
        # By the entries' own time, so that a trainer whose clock is ahead removes nothing.
        lags = [0, *(late - window for late in config.late_windows())]
        oldest = min(
            files.newest() - config.retrain.keep_journal, earliest_needed(limit - (every or HOUR) - lags[-1], window)
        )
        expire(files, oldest, *(earliest_needed(needed - lag, window) for lag in lags))


def _forget_deleted_users(project: Project, files: JournalFiles) -> None:
    if len(ids := forgotten_ids(files)) > files.state.forgotten:
        forget_everywhere(project.state.folder, ids[files.state.forgotten :])
        files.state.forgotten = len(ids)
        files.commit()
