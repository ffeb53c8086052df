"""Settings of a running system, from RANKD_* environment variables and the config's [storage]."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from rankd.errors import RankdError, suggest
from rankd.mirror import is_remote

JOURNAL_MB = 4000
DEFAULT_STORE = ".rankd/store.sqlite"
_STORAGE = ["store", "models", "state"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RANKD_", env_ignore_empty=True)

    store: str = Field(DEFAULT_STORE, repr=False)
    models: Path = Path("models_store")
    precision: Literal["auto", "float32"] = "auto"
    max_candidates: PositiveInt = 10_000
    max_body_bytes: PositiveInt = 10_000_000
    item_cache_mb: PositiveFloat = 64
    counter_cache_mb: PositiveFloat = 32
    journal_mb: PositiveFloat = JOURNAL_MB
    store_timeout_ms: PositiveFloat = 75
    queue_ms: PositiveFloat = 60
    body_seconds: PositiveFloat = 5
    api_keys: str = Field("", repr=False)
    no_auth: bool = False
    log_rankings: bool = False
    threads: PositiveInt = 1
    state: Path = Path(".rankd")
    clock: Path | None = None


def read_settings(config: str | Path | None = None, *, environment: bool = True, **overrides: Any) -> Settings:
    """The overrides that are not None win over the environment, which wins over the config's [storage].

    Without `config`, the working directory's rankd.toml is used if there is one. Default and relative locations start
    from the config's folder, so that the working directory makes no difference. Overrides are taken as they are.
    Without `environment`, its locations are ignored.
    """
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        raise RankdError(f"RANKD_{str(first['loc'][0]).upper()} is {first['input']!r}: {first['msg']}.") from None
    path, unset = Path(config or "rankd.toml"), set(_STORAGE) - (settings.model_fields_set if environment else set())
    storage = _read_storage(path) if config or (unset and path.exists()) else {}
    for name in (name for name in _STORAGE if name not in given):
        location = storage.get(name, Settings.model_fields[name].default) if name in unset else getattr(settings, name)
        setattr(settings, name, _store_in(path.parent, location) if name == "store" else _in(path.parent, location))
    return settings


def export_locations(config: Path | None) -> None:
    """Make this process, and the workers that it starts, find the project's data wherever they read their settings."""
    settings = read_settings(config)
    for name in _STORAGE:
        os.environ[f"RANKD_{name.upper()}"] = str(getattr(settings, name))
    if settings.clock:
        os.environ["RANKD_CLOCK"] = str(settings.clock.resolve())
    if config:  # local copies of models on S3 are kept under the working directory
        os.chdir(config.parent)


def read_toml(path: Path, text: str | None = None) -> dict[str, Any]:
    """With `text`, as if the file held that."""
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
        if key not in _STORAGE:
            raise RankdError(f'{path}: storage has no setting "{key}"; {suggest(key, _STORAGE)}')
        if not (isinstance(value, str) and value.strip()):
            raise RankdError(f"{path}: storage.{key} must be a path or a URL in quotes.")
    return storage


def _in(folder: Path, location: str | Path) -> Path:
    return path if is_remote(path := Path(location)) else (folder / path.expanduser()).resolve()


def _store_in(folder: Path, location: str) -> str:
    location = location.removeprefix("sqlite://")
    return location if "://" in location else str(_in(folder, location))
