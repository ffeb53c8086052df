"""The commands that read the journal or run the hourly loop: `retrain`, `restore` and `replay`."""

import signal
import sys
from collections.abc import Callable
from contextlib import closing
from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from rankd.cli.options import DEFAULT_CONFIG, ConfigFile, Json, ModelFilter, ModelName, Report
from rankd.cli.output import print_json, print_line, print_period, print_replay, print_restore
from rankd.errors import RankdError

app = Typer()


class Ablation(StrEnum):
    """A part of the hourly loop that `replay --without` can leave out, to measure what it adds."""

    COUNTERS = "counters"
    USER_COUNTERS = "user-counters"
    TWO_STAGES = "two-stages"
    ID_DROPOUT = "id-dropout"
    HISTORY = "history"
    GATE = "gate"


def _parse_option(option: str, text: str, parse: Callable[[str], int]) -> int:
    try:
        return parse(text)
    except ValueError as error:
        raise RankdError(f'{option} is "{text}"; {error}.') from None


def _parse_period(text: str) -> int:
    from rankd_training.config import parse_duration

    if (every := _parse_option("--every", text, parse_duration)) < 1000:
        raise RankdError(f'--every is "{text}"; a period is at least "1s".')
    return every


@app.command()
def retrain(
    config: ConfigFile = DEFAULT_CONFIG,
    every: Annotated[
        str | None, Option(metavar="DURATION", help="Keep running, and learn periods of this length, such as 1h.")
    ] = None,
    model: ModelFilter = None,
    take_over: Annotated[
        bool, Option("--take-over", help="Take over the store from another trainer that ran recently and is gone.")
    ] = False,
    json: Json = False,
) -> None:
    """Learn from the journal, and publish new versions.

    A version is published only if it passes the gate. Without --every, the command learns up to the present and stops.
    With --every, it keeps running, and --json prints one line for each period. A store can have only one trainer.
    """
    from rankd.settings import read_settings
    from rankd_training.config import Config
    from rankd_training.jobs.retrain import keep_retraining, retrain
    from rankd_training.progress import Progress

    parsed = Config(config)
    settings = read_settings(config)
    if every is not None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # SIGTERM is the normal way to end this command
        periods = keep_retraining(parsed, settings, _parse_period(every), model, Progress(), take_over=take_over)
        with closing(periods):
            for report in periods:
                print_line(dumps(report)) if json else print_period(report)
    reports = retrain(parsed, settings, model, Progress(), listener=None if json else print_period, take_over=take_over)
    if json:
        print_json(reports)
    if failures := [f"{report['model']}: {report['reason']}." for report in reports if report["outcome"] == "failed"]:
        sys.exit("\n".join(failures))


@app.command()
def restore(config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Rebuild the feature store from the journal's files.

    Use it when the store was emptied, or to move to a new store. It is safe to repeat.
    """
    from rankd_training.config import Config
    from rankd_training.jobs.fill_store import restore_project
    from rankd_training.online.project import Project
    from rankd_training.progress import Progress

    (print_json if json else print_restore)(restore_project(Project(Config(config, models=False), progress=Progress())))


@app.command()
def replay(
    config: ConfigFile = DEFAULT_CONFIG,
    every: Annotated[str, Option(metavar="DURATION", help="The length of a period.")] = "1h",
    model: ModelName = None,
    predictions: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Write the scored rows to this file. Rows from before the first model are left out."
        ),
    ] = None,
    report: Report = None,
    without: Annotated[
        list[Ablation] | None, Option(help="Leave this part of the loop out. The option may be repeated.")
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**32 - 1, metavar="N", help="Use this seed in place of the model's own.")
    ] = None,
    learn_until: Annotated[str | None, Option(metavar="TIME", help="Learn nothing after this moment.")] = None,
    report_from: Annotated[
        str | None, Option(metavar="TIME", help="Measure only the rows from this moment on.")
    ] = None,
    json: Json = False,
) -> None:
    """Backtest the hourly loop on the logged events.

    The model starts untrained, and each period is scored before it is learned. The command touches no store and
    publishes nothing.
    """
    from rankd.features.times import parse_time
    from rankd_training.config import Config
    from rankd_training.jobs.replay import replay
    from rankd_training.progress import Progress

    result = replay(
        Config(config),
        _parse_period(every),
        model,
        without=without or (),
        seed=seed,
        learn_until=None if learn_until is None else _parse_option("--learn-until", learn_until, parse_time),
        report_from=None if report_from is None else _parse_option("--report-from", report_from, parse_time),
        predictions=predictions,
        page=report,
        progress=Progress(),
    )
    (print_json if json else print_replay)(result)
