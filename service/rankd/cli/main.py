"""The commands. Each parses, calls one function and presents its result."""

import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from rankd.cli import hourly, models, start, status
from rankd.cli.options import DEFAULT_CONFIG, ConfigFile, Host, Json, ModelName, NoAuth, OptionalConfig, Port, Report
from rankd.cli.output import (
    print_comparison,
    print_hour,
    print_json,
    print_line,
    print_load,
    print_period,
    print_training,
)
from rankd.errors import RankdError

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(start.app)
app.add_typer(models.app, name="models")
app.add_typer(hourly.app)
app.add_typer(status.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("rankd"))
        raise Exit


@app.callback()
def rankd(_: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False) -> None:
    """An online ranking service. [storage] in rankd.toml, or RANKD_STORE and RANKD_MODELS, say where its data is."""


@app.command()
def train(
    config: ConfigFile = DEFAULT_CONFIG,
    model: ModelName = None,
    predictions: Annotated[Path | None, Option(help="Write the scored test rows to this file.")] = None,
    report: Report = None,
    force: Annotated[bool, Option("--force", help="Publish even if the gate refuses the model.")] = False,
    no_load: Annotated[bool, Option("--no-load", help="Leave a store that was never loaded empty.")] = False,
    json: Json = False,
) -> None:
    """Fit a model to the files, catch up with the journal, and publish it if it passes the gate."""
    from rankd_training.config import Config
    from rankd_training.jobs.train import train
    from rankd_training.progress import Progress

    result = train(
        Config(config),
        name=model,
        predictions=predictions,
        page=report,
        force=force,
        load=not no_load,
        progress=Progress(),
    )
    if result:  # under torchrun, the first process alone publishes
        (print_json if json else print_training)(result)


@app.command()
def compare(
    config: ConfigFile = DEFAULT_CONFIG,
    every_type: Annotated[
        bool, Option("--all", help="Add every type that the config lacks, with its defaults.")
    ] = False,
    plot: Annotated[Path | None, Option(help="Draw quality against latency into this .png, .svg or .pdf.")] = None,
    report: Report = None,
    json: Json = False,
) -> None:
    """Fit the configured models and LightGBM on one split, and show them in one table. It publishes nothing."""
    from rankd_training.config import Config
    from rankd_training.jobs.compare import compare
    from rankd_training.progress import Progress

    rows = compare(Config(config), every_type=every_type, plot=plot, page=report, progress=Progress())
    (print_json if json else print_comparison)(rows)


@app.command()
def load(config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Put users, items, histories and counters in the store. Safe to repeat."""
    from rankd_training.config import Config
    from rankd_training.online.project import Project
    from rankd_training.progress import Progress

    (print_json if json else print_load)(Project(Config(config, models=False), progress=Progress()).load())


@app.command()
def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    workers: Annotated[int, Option(min=1, help="Processes; one for each core.")] = 1,
    no_auth: NoAuth = False,
    config: OptionalConfig = None,
) -> None:
    """Serve the published models over HTTP."""
    from rankd.api.server import serve
    from rankd.settings import export_locations

    export_locations(config)
    serve(host, port, workers, no_auth=no_auth)


@app.command()
def score(
    file: Annotated[Path, Argument(help="Rows to score, with the columns of the events.")],
    output: Annotated[Path, Option("--output", "-o", help="Where to write them; the extension gives the format.")],
    config: ConfigFile = DEFAULT_CONFIG,
    model: ModelName = None,
    json: Json = False,
) -> None:
    """Score a file's rows with the live version of a model."""
    from rankd.clock import read_clock
    from rankd.settings import read_settings
    from rankd_training.config import Config
    from rankd_training.jobs.score import score
    from rankd_training.progress import Progress

    settings = read_settings(config)
    result = score(Config(config, models=False), settings, file, output, model, Progress(), read_clock(settings.clock))
    if json:
        return print_json(result)
    print("Scored {rows:,} rows with {model} {version} ({precision}) into {output}.".format(**result))


@app.command()
def demo(
    folder: Annotated[Path, Option(help="Where the site's files, model and store go.")] = Path("rankd-demo"),
    host: Host = "127.0.0.1",
    port: Port = 8000,
    no_auth: NoAuth = False,
    files_only: Annotated[bool, Option("--files-only", help="Write the site's files and its clock, and stop.")] = False,
    visit: Annotated[str | None, Option(metavar="URL", help="Only send the site's readers to this service.")] = None,
) -> None:
    """Run the whole loop on a simulated news site, on a fast clock. It touches nothing outside its folder."""
    from rankd_training.jobs import demo
    from rankd_training.progress import Progress

    if files_only:
        print(f"Wrote {demo.write_site(folder)} and its data.")
    elif visit:
        demo.visit(folder, visit, print_hour)
    else:
        screen = demo.Screen(print_training, print_line, print_hour, print_period)
        demo.run(folder, host, port, Progress(), screen, no_auth=no_auth)


def main() -> None:
    # Without a handler, the first process of a container ignores SIGTERM, and no command would give up its lease.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app()
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "polars", "onnx", "lightgbm", "matplotlib", "obstore"):
            raise
        extra = "s3" if error.name == "obstore" else "train"
        sys.exit(f"This command needs {error.name}; install rankd[{extra}], as in `pip install '.[{extra}]'`.")
    except RankdError as error:
        sys.exit(str(error))
    except MemoryError:
        sys.exit("rankd ran out of memory. Use fewer rows, or give it more; `rankd check` says what training needs.")
    except OSError as error:
        sys.exit(f"{error.filename or 'rankd'}: {error.strerror or error}.")
