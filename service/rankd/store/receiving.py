"""Storing the events that a backend sends."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from rankd.store import events
from rankd.store.backend import Swap
from rankd.store.history import HISTORY_LIFE
from rankd.store.journal import ITEMS, Entry
from rankd.store.records import encode

if TYPE_CHECKING:
    from rankd.store.contract import Store

ALIASES = 200  # the latest of each user are remembered


class Added(NamedTuple):
    stored: int
    duplicates: int
    deleted: int  # from before their user was deleted


async def receive(store: Store, sent: Sequence[events.Event]) -> Added:
    dated = {entry.user for entry, _ in sent if entry.user is not None and entry.timestamp is not None}
    kept = sent
    if deleted := await store.deleted_users(list(dated)):
        kept = [e for e in sent if (at := deleted.get(e.entry.user)) is None or _time(e.entry) > at]
    stored = await store.update("seen", {k: partial(events.step, k, part) for k, part in events.scopes(kept).items()})
    for entry in (entry for entry, _ in kept if entry.type == "identify"):  # on a retry too, in case it broke off
        assert entry.data is not None and entry.user is not None
        await store.update("alias", {entry.user: partial(_with_alias, entry.user, entry.data)})
        await store.add_clicks([click._replace(user=entry.user) for click in await store.backend.clicks(entry.data)])
    return Added(stored, len(kept) - stored, len(sent) - len(kept))


def _time(entry: Entry) -> int:
    return entry.at if entry.timestamp is None else entry.timestamp


def _with_alias(user: str, alias: str, old: bytes | None) -> tuple[Swap, int]:
    others = [key for key in msgspec.json.decode(old or b"[]") if key != alias]
    return Swap(user, ITEMS, old, encode([*others, alias][-ALIASES:]), life=2 * HISTORY_LIFE), 1
