"""The checks behind `rankd status`: which storage is in use, what is live, how far training lags, what is wrong."""

import asyncio
from pathlib import Path
from typing import Any

from rankd.binding import WrongStore, check_binding, read_drain_cursor, store_exists, store_name
from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import BrokenBundle, Manifest
from rankd.clock import HOUR, MINUTE, read_clock, system_clock
from rankd.errors import RankdError
from rankd.features.times import format_time
from rankd.mirror import is_s3
from rankd.registry.remote import open_registry
from rankd.registry.training_status import TrainingStatus, read_training_status
from rankd.registry.versions import ModelRegistry
from rankd.settings import read_settings, read_toml
from rankd.state import StateFolder
from rankd.store.backlog import first_event_time, journal_fill
from rankd.store.event_type_config import unread_event_types
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import Cursor
from rankd.store.lease import read_lease
from rankd.store.session import store_session

_NEARLY_FULL = 0.8  # as a share of the journal's or Redis's limit
_MAX_PERIODS_WAITING = 3  # if an event has waited in the store for more periods, the loop counts as stopped
_MAX_LEASE_AGE = 2 * MINUTE  # a running trainer that has not renewed its lease for this long has died
_ADVICE = {
    "failed": "Its next run tries again.",
    "rejected": "The live version keeps serving.",
    "set_aside": "Check that the backend sends both impressions and clicks.",
}


def diagnose(config: Path | None) -> dict[str, Any]:
    """Return the report that `rankd status --json` prints. This changes nothing, and creates no store."""
    return _Diagnosis(config).run()


class _Diagnosis:
    """One run of the checks. Each returns its part of the report, and adds to the shared problems and notes."""

    def __init__(self, config: Path | None) -> None:
        self._settings = read_settings(config)
        self._config = (config or Path("rankd.toml")).resolve()
        self._clock = read_clock(self._settings.clock)
        self._problems: list[str] = []
        self._notes: list[str] = []
        # The check of the models finds out what the live models need, and the check of the store uses that.
        self._needs_load = False
        self._history_types: set[str] = set()

    def run(self) -> dict[str, Any]:
        settings = self._settings
        models: list[dict[str, Any]] = []
        loop: dict[str, Any] = {}
        try:
            models = self._check_models(open_registry(settings.models, project=self._config.parent))
        except RankdError as error:
            self._problems.append(str(error))
        try:
            loop = asyncio.run(self._check_loop())
        except RankdError as error:
            self._problems.append(str(error))
        locations = {
            "store": store_name(settings.store),
            "models": _format_location(settings.models),
            "state": _format_location(settings.state),
        }
        return {
            "ok": not self._problems,
            "config": str(self._config) if self._config.exists() else None,
            "storage": locations,
            "models": models,
            "loop": loop,
            "problems": self._problems,
            "notes": self._notes,
        }

    def _check_models(self, models: ModelRegistry) -> list[dict[str, Any]]:
        if not (names := models.names()):
            self._problems.append(
                f"{_format_location(self._settings.models)} holds no model. Run `rankd train` or `rankd retrain`."
            )
        training = read_training_status(models)
        return [self._check_model(models, name, training.get(name)) for name in sorted({*names, *training})]

    def _check_model(self, models: ModelRegistry, name: str, training: TrainingStatus | None) -> dict[str, Any]:
        pinned = models.pinned(name)
        live = None
        for version in models.preferred(name):
            try:
                live = Bundle(models.path(name, version))
                break
            except BrokenBundle as error:
                self._problems.append(f"{name} {version} cannot be served: {error}")
        if live:
            self._needs_load |= live.manifest.needs_load
            self._history_types.update(live.schema.sequences.values())
            if self._would_gain_user_counters(live.manifest):
                self._notes.append(
                    f"{name} does not read the user's own counters yet. It gains them at its next refit: run"
                    " `rankd load` and `rankd train`, or remove its checkpoint if the project has no files."
                )
        if pinned:
            self._notes.append(
                f"{name} is pinned to {pinned}; no new version is served until `rankd models unpin {name}`."
            )
        if training and training.outcome in _ADVICE:
            outcome = training.outcome.replace("_", " ")
            self._problems.append(
                f"The last run for {name} ended as {outcome}: {training.reason}. {_ADVICE[training.outcome]}"
            )
        if training and training.gaps:
            self._notes.append(
                f"The store has dropped journal entries {training.gaps} times before {name} learned them."
            )
        until = max(live.manifest.knows_until if live else 0, (training and training.learned_until) or 0)
        return {
            "name": name,
            "live": live and live.version,
            "pinned": pinned,
            "learned_until": format_time(until) if until else None,
            "behind_seconds": max(0, self._clock() - until) // 1000 if until else None,
            "last_run": training and format_time(training.at),
            "last_outcome": training and training.outcome,
            "last_reason": training and training.reason,
        }

    def _would_gain_user_counters(self, manifest: Manifest) -> bool:
        """Say whether a model lacks the user's counters, although it knows its users and nothing turns them off."""
        schema = manifest.features
        knows_users = schema.history_length or any(field.name == schema.user_id for field in schema.fields)
        if not (schema.counters and knows_users) or schema.user_counters or not self._config.exists():
            return False
        turned_off = read_toml(self._config).get("counters", {}).get("user") is False
        return not turned_off and "user-counters" not in manifest.settings.get("without", ())

    async def _check_loop(self) -> dict[str, Any]:
        settings, project = self._settings, self._config.parent
        state = StateFolder(project, settings.state)
        state.pull(lambda key: key.endswith(".json"))
        try:
            await check_binding(state.folder, settings.store, project)
        except WrongStore as error:
            self._problems.append(str(error))
        if not store_exists(settings.store):
            raise RankdError(
                f"The store {store_name(settings.store)} does not exist. `rankd train` or `rankd load` creates it."
            )
        async with store_session(settings.store, self._clock, settings.journal_mb, create=False) as store:
            trainer = await self._check_trainer(store, read_drain_cursor(state.folder))
            return trainer | await self._check_store_health(store)

    async def _check_store_health(self, store: FeatureStore) -> dict[str, Any]:
        health = await store.backend.health()
        fill = await journal_fill(store, self._settings.journal_mb)
        if health.refusal:
            self._problems.append(f"The store refuses writes: {health.refusal}")
        if fill > _NEARLY_FULL:
            self._problems.append(
                f"The store's journal is {fill:.0%} full, and it drops entries once it is full. Run `rankd retrain`."
            )
        if (health.memory_fill or 0) > _NEARLY_FULL:
            self._problems.append(
                f"Redis's memory is {health.memory_fill:.0%} full. Run `rankd retrain`, or raise maxmemory."
            )
        if self._needs_load and not await store.is_filled():
            self._problems.append(
                "The store lacks the users, items, histories and counters that the live model reads, so it ranks worse."
                " Run `rankd load`, or `rankd restore` if the store was emptied."
            )
        if unread := await unread_event_types(store, self._history_types):
            types = ", ".join(f'"{name}" ({count:,})' for name, count in unread.items())
            self._notes.append(f"No label or history reads these event types of the last day: {types}.")
        return {"unread_types": unread, "journal_fill": round(fill, 4), "memory_fill": health.memory_fill}

    async def _check_trainer(self, store: FeatureStore, drained: Cursor | None) -> dict[str, Any]:
        lease = await read_lease(store)
        oldest = await first_event_time(store, drained)
        waited = 0 if oldest is None else max(0, self._clock() - oldest)
        died = lease is not None and lease.running and system_clock() - lease.renewed_at > _MAX_LEASE_AGE
        if died:
            self._problems.append(f"The trainer has died: {lease}. Start `rankd retrain` again.")
        if waited > _MAX_PERIODS_WAITING * max(HOUR, (lease and lease.every) or 0):
            self._problems.append(
                f"Events have waited {waited / HOUR:.1f} hours for a trainer."
                " Run `rankd retrain --every 1h`, or read its log."
            )
        return {
            "trainer": lease and str(lease),
            "trainer_running": lease is not None and lease.running and not died,
            "oldest_waiting_event": None if oldest is None else format_time(oldest),
        }


def _format_location(location: Path) -> str:
    """Format a location for the user. `Path` has collapsed the two slashes of an s3:// URL."""
    return f"s3://{'/'.join(location.parts[1:])}" if is_s3(location) else str(location)
