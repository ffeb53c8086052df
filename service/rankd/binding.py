"""The record of which feature store a trainer's state folder belongs to.

Checkpoints and journal files hold offsets into one store's journal, and mean nothing beside another store. The binding
stops a command that was started with the wrong RANKD_STORE.
"""

import json
import secrets
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import msgspec

from rankd.durable import atomic_write
from rankd.errors import RankdError
from rankd.settings import DEFAULT_STORE
from rankd.store.backlog import first_event_time
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import USER_STREAMS, Cursor
from rankd.store.session import store_session

_FILE = "store.json"
_FORMAT = 1


class WrongStore(RankdError):
    """The store is not the one that the state folder belongs to."""


class StoreBinding(msgspec.Struct):
    """The content of the state folder's `store.json`."""

    store: str | None  # the `store_name`, or None if the state is from a release that did not record it
    epoch: str  # the store's epoch, which changes when the store is emptied but not when it is moved
    state_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))  # identifies the state in the lease
    format: int = _FORMAT


def store_name(location: str) -> str:
    """Return a store's location in a normal form without password or options, which is safe to show and to save."""
    location = location.removeprefix("sqlite://")
    if "://" not in location:
        return str(Path(location).resolve())
    parts = urlsplit(location)
    hosts = parts.netloc.rpartition("@")[2]
    option = parse_qs(parts.query).get("db", [""])[0]
    if parts.scheme == "unix":
        return f"unix://{parts.path}?db={option or 0}".removesuffix("?db=0")
    database = option or parts.path.strip("/")  # as in redis-py, the option wins
    return f"{parts.scheme}://{hosts}/{database}".removesuffix("/0").rstrip("/")


def store_exists(location: str) -> bool:
    """Say whether a SQLite store's file exists. A Redis URL always counts as existing."""
    name = store_name(location)
    return "://" in name or Path(name).exists()


def read_drain_cursor(state: Path) -> Cursor | None:
    """Return the position up to which the store's journal has been drained into the state's files, if it is known."""
    try:
        return Cursor(*json.loads((state / "journal/state.json").read_bytes())["cursor"])
    except OSError, ValueError, TypeError, KeyError:  # the code that reads the journal's files reports any damage
        return None


def read_binding(state: Path) -> StoreBinding | None:
    """Return the state's binding, or None if it has never been used with a store."""
    path = state / _FILE
    if not path.exists():
        # An earlier release wrote no binding, but its drain cursor has the store's epoch.
        cursor = read_drain_cursor(state)
        return StoreBinding(store=None, epoch=cursor.epoch, state_id=cursor.epoch) if cursor else None
    try:
        return msgspec.json.decode(path.read_bytes(), type=StoreBinding)
    except ValueError:
        raise RankdError(f"{path} is damaged; remove it, and rankd will write it again.") from None


async def bind_state(state: Path, location: str, store: FeatureStore) -> StoreBinding:
    """Record that the state belongs to this store, and return the binding. The state keeps its id."""
    previous = read_binding(state)
    binding = StoreBinding(store_name(location), await _read_epoch(store))
    if previous:
        binding.state_id = previous.state_id
    if binding != previous:
        state.mkdir(parents=True, exist_ok=True)
        with atomic_write(state / _FILE) as temporary:
            temporary.write_bytes(msgspec.json.encode(binding))
    return binding


async def check_binding(state: Path, location: str, project: Path) -> None:
    """Raise WrongStore unless the state may be used with this store. The check never creates a store.

    A store with the recorded name is accepted even if it was emptied, and one with the recorded epoch even if it moved.
    """
    name, binding = store_name(location), read_binding(state)
    if binding is None or binding.store == name:
        return
    if store_exists(location):
        async with store_session(location) as store:
            if await _read_epoch(store) == binding.epoch:
                return
    # `rankd train` fills the default store. Until that store has received an event, leaving it loses nothing.
    if binding.store == store_name(str(project / DEFAULT_STORE)) and not await _has_received_events(binding.store):
        return
    raise WrongStore(
        f"The state in {state} belongs to the store {binding.store or f'whose epoch is {binding.epoch}'}, and this is"
        f" {name}. Set RANKD_STORE, or store under [storage], to the project's store. To move the project to this one,"
        " or if it was emptied, run `rankd restore`."
    )


async def _read_epoch(store: FeatureStore) -> str:
    return (await store.read([], None, 0)).end.epoch


async def _has_received_events(location: str) -> bool:
    if not store_exists(location):
        return False
    async with store_session(location) as store:
        # A gap at the start of a stream means that earlier entries have been drained from it.
        was_drained = bool((await store.read(USER_STREAMS, None, 1)).gaps)
        return was_drained or await first_event_time(store, None) is not None
