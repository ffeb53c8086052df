"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_CONFIG = Path("rankd.toml")

ConfigFile = Annotated[Path, Option("--config", "-c", metavar="FILE", help="The project's config file.")]
OptionalConfig = Annotated[
    Path | None,
    Option(
        "--config",
        "-c",
        metavar="FILE",
        help="The project's config file. The default is rankd.toml in this folder, if there is one.",
    ),
]
ModelName = Annotated[
    str | None, Option("--model", metavar="NAME", help='The model to use. The default is "main", or the only model.')
]
ModelFilter = Annotated[
    str | None, Option("--model", metavar="NAME", help="The model to use. The default is every model.")
]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write a report with charts to this .html file.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Host = Annotated[
    str, Option(metavar="ADDRESS", help="The address to listen on. Any but loopback needs API keys or --no-auth.")
]
NoAuth = Annotated[bool, Option("--no-auth", help="Allow an address other than loopback without RANKD_API_KEYS.")]
Port = Annotated[int, Option(min=1, max=65535, metavar="N", help="The port to listen on.")]
