"""Which store a trainer's state belongs to. Its checkpoints and journal files mean nothing beside another one."""

import json
import secrets
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from rankd.durable import replacing
from rankd.errors import RankdError
from rankd.settings import DEFAULT_STORE
from rankd.store import open_store
from rankd.store.backlog import first_event_time
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import USER_STREAMS, Cursor

_FILE, _FORMAT = "store.json", 1


class WrongStore(RankdError):
    """The store is not the one that the state belongs to."""


class StoreBinding(msgspec.Struct):
    store: str | None  # its name; None for a state from before names were recorded
    epoch: str  # it changes when the store is emptied, and stays when the store is moved
    state_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    format: int = _FORMAT


def store_name(location: str) -> str:
    """The location without its password and options, fit to be shown and stored."""
    if "://" not in (location := location.removeprefix("sqlite://")):
        return str(Path(location).resolve())
    parts = urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.removesuffix('/0').rstrip('/')}"


def store_exists(location: str) -> bool:
    return "://" in (name := store_name(location)) or Path(name).exists()


async def epoch_of(store: FeatureStore) -> str:
    return (await store.read([], None, 0)).end.epoch


def drained_until(state: Path) -> Cursor | None:
    """The place in the store's streams that the state's journal files have reached."""
    try:
        return Cursor(*json.loads((state / "journal/state.json").read_bytes())["cursor"])
    except OSError, ValueError, TypeError, KeyError:  # whoever reads the journal names what is wrong with it
        return None


def read_binding(state: Path) -> StoreBinding | None:
    if not (path := state / _FILE).exists():
        return StoreBinding(None, cursor.epoch, cursor.epoch) if (cursor := drained_until(state)) else None
    try:
        return msgspec.json.decode(path.read_bytes(), type=StoreBinding)
    except ValueError:
        raise RankdError(f"{path} is damaged; remove it, and it is written again.") from None


async def check_store(state: Path, location: str, project: Path) -> None:
    """Raise OtherStore unless the store is the state's own, perhaps moved or emptied. It creates no store."""
    name = store_name(location)
    if (bound := read_binding(state)) is None or bound.store == name:
        return
    if store_exists(location):
        store = open_store(location)
        try:
            if await epoch_of(store) == bound.epoch:
                return
        finally:
            await store.close()
    # `train` fills the default store. Until that has had an event, choosing a real one leaves nothing behind.
    if bound.store == store_name(str(project / DEFAULT_STORE)) and not await _has_had_events(bound.store):
        return
    raise WrongStore(
        f"The state in {state} belongs to the store {bound.store or f'whose epoch is {bound.epoch}'}, and this is"
        f" {name}. Set RANKD_STORE, or store under [storage], to the project's store. To move the project to this one,"
        " or if it was emptied, run `rankd restore`."
    )


async def bind(state: Path, location: str, store: FeatureStore) -> StoreBinding:
    before = read_binding(state)
    bound = StoreBinding(store_name(location), await epoch_of(store))
    bound.state_id = before.state_id if before else bound.state_id
    if bound != before:
        state.mkdir(parents=True, exist_ok=True)
        with replacing(state / _FILE) as draft:
            draft.write_bytes(msgspec.json.encode(bound))
    return bound


async def _has_had_events(location: str) -> bool:
    if not store_exists(location):
        return False
    store = open_store(location)
    try:
        drained = (await store.read(USER_STREAMS, None, 1)).gaps
        return bool(drained) or await first_event_time(store, None) is not None
    finally:
        await store.close()
