"""The commands that come before training."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from rankd.cli.options import DEFAULT_CONFIG, ConfigFile, Json, ModelName
from rankd.cli.output import print_check, print_json

app = Typer()
File = Annotated[str | None, Option(metavar="FILE")]
Column = Annotated[str | None, Option(metavar="COLUMN")]


@app.command()
def init(
    events: Annotated[str, Argument(help="The log: a file, a folder, or a glob in quotes.")],
    items: File = None,
    users: File = None,
    history: Annotated[str | None, Option(metavar="FILE", help="Earlier clicks, for the histories.")] = None,
    validation: File = None,
    test: File = None,
    label: Column = None,
    threshold: Annotated[float | None, Option(help="A label of this or more counts as a click.")] = None,
    clicks_only: Annotated[bool, Option("--clicks-only", help="Every row is a click.")] = False,
    user_id: Column = None,
    item_id: Column = None,
    timestamp: Column = None,
    request_id: Column = None,
    position: Column = None,
    shown: Annotated[str | None, Option(metavar="COLUMN", help="Lists of shown ids.")] = None,
    clicked: Annotated[str | None, Option(metavar="COLUMN", help="Lists of clicked ids.")] = None,
    event_type: Column = None,
    impression: Annotated[str | None, Option(help="The event type of a shown item.")] = None,
    click: Annotated[str | None, Option(help="The event type to rank for.")] = None,
    encoding: Annotated[str | None, Option(help="Of CSV files that are not UTF-8.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the config if it exists.")] = False,
    config: Annotated[Path, Option("--config", "-c", help="The file to write.")] = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Write a rankd.toml from the files. Options settle what the files cannot tell."""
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
    """Report on the data's health, and on the memory that training will need."""
    from rankd_training.config import Config
    from rankd_training.jobs.check import check

    (print_json if json else print_check)(check(Config(config), model))
