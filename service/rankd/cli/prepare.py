"""The commands that prepare a project for training: `init` and `check`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from rankd.cli.options import DEFAULT_CONFIG, ConfigFile, Json, ModelName
from rankd.cli.output import print_check, print_json

app = Typer()


def _file(help: str) -> Any:
    return Option(metavar="FILE", help=help)


def _column(help: str) -> Any:
    return Option(metavar="COLUMN", help=help)


@app.command()
def init(
    events: Annotated[str, Argument(metavar="EVENTS", help="The log: a file, a folder, or a glob in quotes.")],
    items: Annotated[str | None, _file("A file with one row for each item.")] = None,
    users: Annotated[str | None, _file("A file with one row for each user.")] = None,
    history: Annotated[str | None, _file("A file of earlier clicks, which fill the histories.")] = None,
    validation: Annotated[str | None, _file("A file of validation rows.")] = None,
    test: Annotated[str | None, _file("A file of test rows.")] = None,
    label: Annotated[str | None, _column("The column of the label.")] = None,
    threshold: Annotated[
        float | None, Option(metavar="N", help="Count a label of this value or more as a click.")
    ] = None,
    clicks_only: Annotated[bool, Option("--clicks-only", help="Declare that every row is a click.")] = False,
    user_id: Annotated[str | None, _column("The column of the user's id.")] = None,
    item_id: Annotated[str | None, _column("The column of the item's id.")] = None,
    timestamp: Annotated[str | None, _column("The column of the row's time.")] = None,
    request_id: Annotated[str | None, _column("The column that groups the rows of one request.")] = None,
    position: Annotated[str | None, _column("The column of the item's slot in the list.")] = None,
    shown: Annotated[str | None, _column("The column that lists a request's shown ids.")] = None,
    clicked: Annotated[str | None, _column("The column that lists a request's clicked ids.")] = None,
    event_type: Annotated[str | None, _column("The column of the event's type.")] = None,
    impression: Annotated[str | None, Option(metavar="TYPE", help="The event type of a shown item.")] = None,
    click: Annotated[str | None, Option(metavar="TYPE", help="The event type that the model is to predict.")] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of CSV files that are not UTF-8.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the config if it exists.")] = False,
    config: Annotated[
        Path, Option("--config", "-c", metavar="FILE", help="The config file to write.")
    ] = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Write a rankd.toml for your data files.

    The command guesses the ids, the label and the features, and explains each guess in a comment. Use the options to
    settle what it cannot tell or gets wrong.
    """
    # This comes first, while the options are the only local names.
    given = {name: value for name, value in locals().items() if value is not None}
    from rankd_training.config import DataConfig
    from rankd_training.jobs.init import init

    kinds = "events", "items", "users", "history", "validation", "test"
    files: dict[str, str] = {key: given.pop(key) for key in kinds if key in given}
    settings = {key: value for key, value in given.items() if key in DataConfig.model_fields}
    result = init(config, files, settings, clicks_only=clicks_only, force=force)
    print_json(result) if json else print(f"{result['text']}\nWrote {config}. Next: `rankd check`, or `rankd train`.")


@app.command()
def check(config: ConfigFile = DEFAULT_CONFIG, model: ModelName = None, json: Json = False) -> None:
    """Check the data files before training.

    The report shows missing and unknown values, events whose user or item has no row, the label over time, and columns
    that may leak the label. It also estimates the memory that training will need, to within about half.
    """
    from rankd_training.config import Config
    from rankd_training.jobs.check import check

    (print_json if json else print_check)(check(Config(config), model))
