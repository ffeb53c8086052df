"""Settings of a running system, from RANKD_* environment variables."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from rankd.errors import RankdError

JOURNAL_MB = 4000


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RANKD_", env_ignore_empty=True)

    store: str = Field(".rankd/store.sqlite", repr=False)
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
    state: Path | None = None
    clock: Path | None = None


def read_settings(**overrides: Any) -> Settings:
    """The environment's settings, under those overrides that are not None."""
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise RankdError(f"RANKD_{str(first['loc'][0]).upper()} is {first['input']!r}: {first['msg']}.") from None
