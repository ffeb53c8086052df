"""The commands of the hourly loop."""

import signal
import sys
from collections.abc import Callable
from contextlib import closing
from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from rankd.cli.options import DEFAULT_CONFIG, ConfigFile, Json, ModelName, Report
from rankd.cli.output import print_json, print_line, print_period, print_replay, print_restore
from rankd.errors import RankdError

app = Typer()


class Ingredient(StrEnum):
    COUNTERS = "counters"
    TWO_STAGES = "two-stages"
    ID_DROPOUT = "id-dropout"
    HISTORY = "history"
    GATE = "gate"


def _read(option: str, text: str, parse: Callable[[str], int]) -> int:
    try:
        return parse(text)
    except ValueError as error:
        raise RankdError(f'{option} is "{text}"; {error}.') from None


def _period(text: str) -> int:
    from rankd_training.config import parse_duration

    if (every := _read("--every", text, parse_duration)) < 1000:
        raise RankdError(f'--every is "{text}"; a period is at least "1s".')
    return every


@app.command()
def retrain(
    config: ConfigFile = DEFAULT_CONFIG,
    every: Annotated[str | None, Option(metavar="1h", help="Keep running, with periods of this length.")] = None,
    model: Annotated[str | None, Option(help="The model; by default all.")] = None,
    take_over: Annotated[
        bool, Option("--take-over", help="Take the store from a trainer that ran lately and is gone.")
    ] = False,
    json: Json = False,
) -> None:
    """Learn from the journal, and publish what passes the gate."""
    from rankd.settings import read_settings
    from rankd_training.config import Config
    from rankd_training.jobs.retrain import keep_retraining, retrain
    from rankd_training.progress import Progress

    chosen, settings = Config(config), read_settings(config)
    if every is not None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # that is how it is meant to end
        with closing(keep_retraining(chosen, settings, _period(every), model, Progress(), take_over=take_over)) as run:
            for report in run:
                print_line(dumps(report)) if json else print_period(report)
    reports = retrain(chosen, settings, model, Progress(), listener=None if json else print_period, take_over=take_over)
    if json:
        print_json(reports)
    if failures := [f"{report['model']}: {report['reason']}." for report in reports if report["outcome"] == "failed"]:
        sys.exit("\n".join(failures))


@app.command()
def restore(config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Rebuild an emptied or a new store from the journal's files. Safe to repeat."""
    from rankd_training.config import Config
    from rankd_training.online.project import Project
    from rankd_training.progress import Progress

    (print_json if json else print_restore)(Project(Config(config, models=False), progress=Progress()).restore())


@app.command()
def replay(
    config: ConfigFile = DEFAULT_CONFIG,
    every: Annotated[str, Option(metavar="1h", help="The length of a period.")] = "1h",
    model: ModelName = None,
    predictions: Annotated[Path | None, Option(help="Write every row that had a model to score it.")] = None,
    report: Report = None,
    without: Annotated[list[Ingredient] | None, Option(help="Leave this out; it may be repeated.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="In place of the model's.")] = None,
    learn_until: Annotated[str | None, Option(metavar="TIME", help="Learn nothing after this moment.")] = None,
    report_from: Annotated[str | None, Option(metavar="TIME", help="Measure only the rows from here on.")] = None,
    json: Json = False,
) -> None:
    """Run the hourly loop over the logged events, from nothing. Each period is scored before it is learned."""
    from rankd.features.times import parse_time
    from rankd_training.config import Config
    from rankd_training.jobs.replay import replay
    from rankd_training.progress import Progress

    result = replay(
        Config(config),
        _period(every),
        model,
        without=without or (),
        seed=seed,
        learn_until=None if learn_until is None else _read("--learn-until", learn_until, parse_time),
        report_from=None if report_from is None else _read("--report-from", report_from, parse_time),
        predictions=predictions,
        page=report,
        progress=Progress(),
    )
    (print_json if json else print_replay)(result)
