"""The commands. Each parses, calls one function and presents its result."""

import os
import shlex
import sys
from importlib.metadata import version
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from rankd.cli import models
from rankd.cli.options import DEFAULT_CONFIG, ConfigFile, Host, Json, ModelName, Port, UnreadConfig
from rankd.cli.output import print_json, print_training
from rankd.errors import RankdError

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(models.app, name="models")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("rankd"))
        raise Exit


@app.callback()
def rankd(_: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False) -> None:
    """An online ranking service. RANKD_STORE names the store and RANKD_MODELS the folder of models."""


@app.command()
def train(
    config: ConfigFile = DEFAULT_CONFIG,
    model: ModelName = None,
    predictions: Annotated[Path | None, Option(help="Write the scored test rows to this file.")] = None,
    json: Json = False,
) -> None:
    """Fit a model, report on the test rows, catch up on them and publish."""
    from rankd.settings import read_settings
    from rankd_training.config import Config
    from rankd_training.jobs.train import train
    from rankd_training.progress import Progress

    result = train(Config(config), read_settings().models, model, predictions, Progress())
    (print_json if json else print_training)(result)


@app.command()
def load(config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Put users, items and histories in the store. Safe to repeat."""
    from rankd.settings import read_settings
    from rankd_training.config import Config
    from rankd_training.jobs.load import load
    from rankd_training.progress import Progress

    counts = load(Config(config), read_settings().store, Progress())
    if json:
        return print_json(counts)
    print("Loaded {items:,} items, {users:,} users and {clicks:,} clicks ({new_clicks:,} new).".format(**counts))
    if counts["superseded"]:
        print(f"{counts['superseded']:,} records were left alone: the store has a later write than the file.")


@app.command()
def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    workers: Annotated[int, Option(min=1, help="Processes; one for each core.")] = 1,
    config: UnreadConfig = DEFAULT_CONFIG,
) -> None:
    """Serve the published models over HTTP."""
    from rankd.api.server import serve

    serve(host, port, workers)


@app.command()
def score(
    file: Annotated[Path, Argument(help="Rows to score, with the columns of the events.")],
    output: Annotated[Path, Option("--output", "-o", help="Where to write them; the extension gives the format.")],
    config: ConfigFile = DEFAULT_CONFIG,
    model: ModelName = None,
    json: Json = False,
) -> None:
    """Score a file's rows with the live version of a model."""
    from rankd.settings import read_settings
    from rankd_training.config import Config
    from rankd_training.jobs.score import score
    from rankd_training.progress import Progress

    result = score(Config(config), read_settings(), file, output, model, Progress())
    if json:
        return print_json(result)
    print("Scored {rows:,} rows with {model} {version} ({precision}) into {output}.".format(**result))


@app.command()
def demo(
    folder: Annotated[Path, Option(help="Where the site's files, model and store go.")] = Path("rankd-demo"),
    host: Host = "127.0.0.1",
    port: Port = 8000,
    files_only: Annotated[bool, Option("--files-only", help="Write the site's files and stop.")] = False,
) -> None:
    """Simulate a news site, train on it, and serve it. It touches nothing outside its folder."""
    from rankd.api.server import check_port, serve
    from rankd.settings import read_settings
    from rankd_training.jobs.demo import prepare, write_site
    from rankd_training.progress import Progress

    if files_only:
        return print(f"Wrote {write_site(folder)} and its data.")
    check_port(host, port)
    os.environ.update(RANKD_MODELS=str(folder / "models_store"), RANKD_STORE=str(folder / "store.sqlite"))
    result, request = prepare(write_site(folder), read_settings(), Progress())
    print_training(result)
    curl = f"curl -s --retry 5 --retry-connrefused http://{host}:{port}/v1/rank -H 'Content-Type: application/json'"
    print(f"\nTry, in another terminal:\n\n{curl} -d {shlex.quote(dumps(request))}\n", flush=True)
    serve(host, port, 1)


def main() -> None:
    try:
        app()
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "polars", "onnx"):
            raise
        sys.exit(f"This command needs {error.name}; install rankd with its extra, as in `pip install '.[train]'`.")
    except RankdError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or 'rankd'}: {error.strerror or error}.")
