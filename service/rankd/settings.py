"""The settings of a running system, read from RANKD_* environment variables and the config's [storage] section.

The docstrings of the fields are the settings reference: docs/generate.py copies them into docs/settings.md.
"""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from rankd.errors import RankdError, suggest
from rankd.mirror import is_s3

JOURNAL_MB = 4000
DEFAULT_STORE = ".rankd/store.sqlite"
LOCATIONS = ["store", "models", "state"]  # the settings that [storage] can give too


class Settings(BaseSettings):
    """Each setting is read from an environment variable. A variable that is empty counts as not set."""

    model_config = SettingsConfigDict(env_prefix="RANKD_", env_ignore_empty=True)

    store: str = Field(DEFAULT_STORE, repr=False)
    """The feature store: a SQLite file, or a `redis://` or `rediss://` URL."""
    models: Path = Path("models_store")
    """The model registry, which holds the published versions: a folder, or `s3://bucket/prefix`."""
    state: Path = Path(".rankd")
    """The trainer's checkpoints and the journal's files: a folder, or `s3://bucket/prefix`."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` serves a version's int8 graph if it has one. `float32` never does."""
    max_candidates: PositiveInt = 10_000
    """The most candidates that one rank request may have."""
    max_body_bytes: PositiveInt = 10_000_000
    """The largest request body that the service accepts."""
    item_cache_mb: PositiveFloat = 64
    """The size of the cache of encoded items. Each worker has one for each model."""
    counter_cache_mb: PositiveFloat = 32
    """The size of each worker's cache of counters. The default holds about 285,000 counters."""
    journal_mb: PositiveFloat = JOURNAL_MB
    """The most that the store's journal holds between two runs of `retrain`."""
    store_timeout_ms: PositiveFloat = 75
    """How long a rank request waits for Redis before it is answered without it."""
    queue_ms: PositiveFloat = 60
    """A worker's queue counts as congested when it would take this long to serve. An overloaded worker also refuses the
    requests that have waited two thirds as long."""
    body_seconds: PositiveFloat = 5
    """How long a request's body may take to arrive. Its headers get twice as long."""
    api_keys: str = Field("", repr=False)
    """The API keys, as `KEY:scope+scope,KEY:scope`. The scopes are `rank`, `write` and `admin`, and a key that names
    none has them all."""
    no_auth: bool = False
    """Allows the service to listen on an address other than loopback without API keys."""
    log_rankings: bool = False
    """Logs a line for every rank request, and not only for those that fail, are degraded or are slow."""
    threads: PositiveInt = 1
    """The number of threads that onnxruntime uses in each worker."""
    clock: Path | None = None
    """The file that `rankd demo` writes for its fast clock. Without it, rankd uses the system's clock."""


def read_settings(config: str | Path | None = None, *, environment: bool = True, **overrides: Any) -> Settings:
    """Read the settings. Overrides that are not None win over the environment, which wins over [storage].

    Without `config`, the working directory's rankd.toml is used if there is one. Default and relative locations start
    from the config's folder, so that the working directory makes no difference; overrides are taken as they are.
    `environment=False` ignores the locations that the environment gives, but not its other settings.
    """
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        raise RankdError(f"RANKD_{str(first['loc'][0]).upper()} is {first['input']!r}: {first['msg']}.") from None
    path = Path(config or "rankd.toml")
    unset = set(LOCATIONS) - (settings.model_fields_set if environment else set())
    storage = _read_storage(path) if config or (unset and path.exists()) else {}
    for name in LOCATIONS:
        if name in given:
            continue
        location = storage.get(name, Settings.model_fields[name].default) if name in unset else getattr(settings, name)
        resolve = _resolve_store if name == "store" else _resolve_path
        setattr(settings, name, resolve(path.parent, location))
    return settings


def put_locations_in_environment(config: Path | None) -> None:
    """Set the RANKD_* variables to absolute locations, so that this process and its workers all find the same data."""
    settings = read_settings(config)
    for name in LOCATIONS:
        os.environ[f"RANKD_{name.upper()}"] = str(getattr(settings, name))
    if settings.clock:
        os.environ["RANKD_CLOCK"] = str(settings.clock.resolve())
    if config:  # local copies of models on S3 are kept under the working directory
        os.chdir(config.parent)


def read_toml(path: Path, text: str | None = None) -> dict[str, Any]:
    """Parse the file at `path`, or `text` as if the file held it."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig") if text is None else text)
    except OSError as error:
        advice = "name the config with --config, or write one with `rankd init`"
        raise RankdError(f"{path}: {error.strerror}; {advice}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise RankdError(f"{path}: {error}.") from None


def _read_storage(path: Path) -> dict[str, str]:
    if not isinstance(storage := read_toml(path).get("storage", {}), dict):
        raise RankdError(f"{path}: storage must be a section, [storage].")
    for key, value in storage.items():
        if key not in LOCATIONS:
            raise RankdError(f'{path}: storage has no setting "{key}"; {suggest(key, LOCATIONS)}')
        if not (isinstance(value, str) and value.strip()):
            raise RankdError(f"{path}: storage.{key} must be a path or a URL in quotes.")
    return storage


def _resolve_path(folder: Path, location: str | Path) -> Path:
    """Make a local path absolute, starting from `folder`. An S3 location stays as it is."""
    return path if is_s3(path := Path(location)) else (folder / path.expanduser()).resolve()


def _resolve_store(folder: Path, location: str) -> str:
    """Make a SQLite file's path absolute, starting from `folder`. A URL stays as it is."""
    location = location.removeprefix("sqlite://")
    return location if "://" in location else str(_resolve_path(folder, location))
