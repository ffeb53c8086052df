"""`rankd retrain`: run the hourly loop once, or on a schedule. The loop itself is in `online/retrainer.py`."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from rankd.binding import WrongStore
from rankd.clock import Clock
from rankd.errors import RankdError, StoreUnavailable, describe_error
from rankd.settings import Settings
from rankd_training.config import Config
from rankd_training.online.project import Project
from rankd_training.online.retrainer import Report, run_once
from rankd_training.progress import Progress

_RETRY_SECONDS = 10
_SECONDS_BETWEEN_FILL_CHECKS = 5
_SECONDS_BETWEEN_DRAINS = 15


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
    """Learn up to the present in hourly periods, and return a report on each period of each model.

    `listener` gets each report as soon as its period is done.
    """
    project = Project(config, settings, progress, clock)
    reports = []
    with _only_retrain_process(project), project.leased(until_next_run=True, take_over=take_over):
        for report in run_once(project, name, None):
            reports.append(report)
            if listener:
                listener(report)
    return reports


def keep_retraining(
    config: Config, settings: Settings, every: int, name: str | None, progress: Progress, *, take_over: bool = False
) -> Generator[Report]:
    """Run the loop every `every` milliseconds for ever, and yield its reports.

    It reads the config anew for each run, tries again after a failure, and drains a filling store between runs.
    """
    project = Project(config, settings, progress)
    if name:
        config.model_name(name)  # a wrong name fails now, and is not retried
    with _only_retrain_process(project), ExitStack() as lease:
        while True:
            try:
                lease.enter_context(project.leased(every, take_over=take_over))
                break
            except StoreUnavailable as error:  # an outage passes, but the wrong store or another trainer does not
                _wait_to_retry(progress, error)
        while True:
            due = (project.clock() // every + 1) * every
            try:
                project.config = Config(config.path)
                yield from run_once(project, name, every)
                _wait_for_next_run(project, due, every)
            except WrongStore:  # `rankd restore` has moved the project, and waiting will not change that
                raise
            except Exception as error:  # whatever else happened once, the loop must go on
                _wait_to_retry(progress, error)


def _wait_for_next_run(project: Project, due: int, every: int) -> None:
    """Wait until the next run is due or the clock is set back. Meanwhile, drain the store whenever it is filling."""
    next_check = time.monotonic() + _SECONDS_BETWEEN_FILL_CHECKS
    while due - every <= project.clock() < due:
        time.sleep(0.1)
        if time.monotonic() > next_check:
            filling = project.is_filling()
            if filling:
                with project.journal() as files:
                    project.drain(files)
            next_check = time.monotonic() + (_SECONDS_BETWEEN_DRAINS if filling else _SECONDS_BETWEEN_FILL_CHECKS)


def _wait_to_retry(progress: Progress, error: Exception) -> None:
    progress.say(f"{describe_error(error)}. Trying again in {_RETRY_SECONDS} s.")
    time.sleep(_RETRY_SECONDS)


@contextmanager
def _only_retrain_process(project: Project) -> Iterator[None]:
    """Refuse to start beside another `rankd retrain` with the same state folder, which the lease would allow."""
    folder = project.state.folder
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "retrain.lock").acquire(timeout=0)
    except Timeout:
        raise RankdError(f"Another `rankd retrain` is running on {folder}.") from None
    with lock:
        yield
