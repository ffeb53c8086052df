"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_CONFIG = Path("rankd.toml")

ConfigFile = Annotated[Path, Option("--config", "-c", help="The rankd.toml to use.")]
OptionalConfig = Annotated[
    Path | None, Option("--config", "-c", help="The project's rankd.toml; by default the one here, if there is one.")
]
ModelName = Annotated[str | None, Option("--model", help='The model; by default "main", or the only one.')]
Report = Annotated[Path | None, Option(help="Write a report to this .html file.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Host = Annotated[str, Option(help="The address to listen on.")]
NoAuth = Annotated[bool, Option("--no-auth", help="Allow an address other than loopback without RANKD_API_KEYS.")]
Port = Annotated[int, Option(min=1, max=65535, help="The port to listen on.")]
