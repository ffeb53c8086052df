"""The entry point of `rankd`, and the commands that train, load, serve and score.

Each command parses its options, calls one function and presents the result.
"""

import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from rankd.cli import hourly, models, prepare, status
from rankd.cli.options import DEFAULT_CONFIG, ConfigFile, Host, Json, ModelName, NoAuth, OptionalConfig, Port, Report
from rankd.cli.output import (
    print_comparison,
    print_evaluation,
    print_hour,
    print_json,
    print_line,
    print_load,
    print_period,
    print_training,
)
from rankd.errors import RankdError

DEMO_FOLDER = Path("rankd-demo")

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(prepare.app)
app.add_typer(models.app, name="models")
app.add_typer(hourly.app)
app.add_typer(status.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("rankd"))
        raise Exit


@app.callback()
def rankd(_: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False) -> None:
    """rankd trains ranking models, serves them over HTTP, and keeps them learning from live events.

    The [storage] section of rankd.toml says where a project's data is. RANKD_STORE, RANKD_MODELS and RANKD_STATE
    override it.
    """


@app.command()
def train(
    config: ConfigFile = DEFAULT_CONFIG,
    model: ModelName = None,
    predictions: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the scored test rows to this file. Its extension gives the format."),
    ] = None,
    report: Report = None,
    force: Annotated[bool, Option("--force", help="Publish even if the gate refuses the model.")] = False,
    no_load: Annotated[
        bool, Option("--no-load", help="Do not fill the feature store, even if it was never loaded.")
    ] = False,
    json: Json = False,
) -> None:
    """Train a model on the data files and publish it.

    The model is fitted, measured on the test rows, and then caught up with the journal. It is published only if it
    passes the gate; otherwise the command exits with 1. A feature store that was never loaded is filled from the files.
    """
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
        bool, Option("--all", help="Also fit every model type that the config lacks, with its default settings.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot quality against latency in this .png, .svg or .pdf file.")
    ] = None,
    report: Report = None,
    json: Json = False,
) -> None:
    """Compare the configured models with each other and LightGBM.

    All are fitted on the same split and shown in one table. Nothing is published.
    """
    from rankd_training.config import Config
    from rankd_training.jobs.compare import compare
    from rankd_training.progress import Progress

    rows = compare(Config(config), every_type=every_type, plot=plot, page=report, progress=Progress())
    (print_json if json else print_comparison)(rows)


@app.command()
def evaluate(
    scores: Annotated[
        str, Option(metavar="COLUMN", help="The column of the events that holds your present ranker's scores.")
    ],
    config: ConfigFile = DEFAULT_CONFIG,
    model: ModelName = None,
    json: Json = False,
) -> None:
    """Measure your present ranker beside rankd.

    A model is fitted as in `train`, and both are measured on the same test rows. Nothing is published.
    """
    from rankd_training.config import Config
    from rankd_training.jobs.evaluate import evaluate
    from rankd_training.progress import Progress

    (print_json if json else print_evaluation)(evaluate(Config(config), scores, model, Progress()))


@app.command()
def load(config: ConfigFile = DEFAULT_CONFIG, json: Json = False) -> None:
    """Load the data files into the feature store.

    Their users, items, histories and counters are merged with what the store holds. A load never undoes a newer write
    or a deletion, and it is safe to repeat.
    """
    from rankd_training.config import Config
    from rankd_training.jobs.fill_store import load_project
    from rankd_training.online.project import Project
    from rankd_training.progress import Progress

    (print_json if json else print_load)(load_project(Project(Config(config, models=False), progress=Progress())))


@app.command()
def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    workers: Annotated[
        int, Option(min=1, metavar="N", help="The number of worker processes. Use one for each core.")
    ] = 1,
    no_auth: NoAuth = False,
    config: OptionalConfig = None,
) -> None:
    """Serve the published models over HTTP.

    New versions are swapped in as they are published, without a restart.
    """
    from rankd.api.server import serve
    from rankd.settings import put_locations_in_environment

    put_locations_in_environment(config)
    serve(host, port, workers, no_auth=no_auth)


@app.command()
def score(
    file: Annotated[
        Path, Argument(metavar="FILE", help="The rows to score. They have the same columns as the events.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The file to write. Its extension gives the format.")
    ],
    config: ConfigFile = DEFAULT_CONFIG,
    model: ModelName = None,
    json: Json = False,
) -> None:
    """Score a file's rows with the live version of a model.

    Users, items, histories and counters come from the config's data files, and not from the feature store.
    """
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
    folder: Annotated[Path, Option(metavar="PATH", help="The folder for all that the demo writes.")] = DEMO_FOLDER,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    no_auth: NoAuth = False,
    files_only: Annotated[bool, Option("--files-only", help="Write the site's files and its clock, and stop.")] = False,
    visit: Annotated[
        str | None, Option(metavar="URL", help="Only send the site's simulated readers to the service at this URL.")
    ] = None,
) -> None:
    """Run the whole loop on a simulated news site.

    The demo trains, serves, sends traffic and retrains on a fast clock, on which an hour takes 15 seconds. It touches
    nothing outside its folder.
    """
    from rankd_training.jobs import demo
    from rankd_training.progress import Progress

    if files_only:
        print(f"Wrote {demo.write_site(folder)} and its data.")
    elif visit:
        demo.visit(folder, visit, print_hour)
    else:
        screen = demo.DemoOutput(print_training, print_line, print_hour, print_period)
        demo.run(folder, host, port, Progress(), screen, no_auth=no_auth)


def main() -> None:
    """Run the command, and turn each expected failure into one message without a traceback."""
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
