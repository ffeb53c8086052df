"""The lease that lets one trainer drain a store. Two would each take entries that the other then lacks.

A running trainer renews the lease every few seconds. Another one watches it, and takes over once it has stood still for
long enough, so that no two machines' clocks need to agree.
"""

import asyncio
import os
import socket
import time

import msgspec
from msgspec.structs import replace

from rankd.clock import HOUR, system_clock
from rankd.errors import RankdError
from rankd.features.times import format_time
from rankd.store.backend import CompareAndSwap
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import ITEMS

RENEWAL_SECONDS, EXPIRY_SECONDS = 2.0, 20.0
_BETWEEN_RUNS = 2 * HOUR  # for so long, a trainer that runs once an hour from cron keeps its claim
_KEY = "trainer"


class LeaseHeld(RankdError):
    """Another trainer holds the store's lease."""


class Lease(msgspec.Struct):
    state_id: str  # it follows the state folder to another machine
    host: str
    folder: str
    store: str
    pid: int
    every: int | None  # the length of a period, for a trainer that keeps running
    running: bool = True
    renewed_at: int = 0

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, with its state in {self.folder}"

    def is_same(self, other: Lease) -> bool:
        return (self.state_id, self.host, self.folder) == (other.state_id, other.host, other.folder)

    def continues_as(self, other: Lease) -> bool:
        """Whether the other is this trainer's next run, and not a second trainer with a copy of its state.

        A container has a new host name for each run. A project on SQLite can be moved or copied with its store.
        """
        if self.state_id != other.state_id:
            return (self.host, self.folder) == (other.host, other.folder)
        return self.folder == other.folder or ("://" not in other.store and self.store != other.store)


def own_lease(state_id: str, folder: str, store: str, every: int | None) -> Lease:
    return Lease(state_id, socket.gethostname(), folder, store, os.getpid(), every)


async def read_lease(store: FeatureStore) -> Lease | None:
    return _decode((await store.backend.read("state", [_KEY]))[0])


async def acquire(store: FeatureStore, own: Lease, *, take_over: bool = False) -> Lease | None:
    """Returns the lease as it was. `take_over` ends the claim of a trainer between two runs, never a running one's."""
    while True:
        found = await read_lease(store)
        if found and found.running and not found.is_same(own):
            if (later := await _next_change(store, found)) != found:
                if later and later.running:
                    raise LeaseHeld(f"Another trainer is running on this store: {later}. Run one trainer.")
                continue
        elif (
            found
            and not (found.continues_as(own) or take_over)
            and abs(system_clock() - found.renewed_at) < _BETWEEN_RUNS
        ):
            raise LeaseHeld(
                f"Another trainer drained this store at {format_time(found.renewed_at)}: {found}. Run one trainer."
                " If that one is gone, give `rankd retrain --take-over`, or wait until it has been away for two hours."
            )
        if await _replace(store, found, replace(own, renewed_at=system_clock())):
            return found


async def renew(store: FeatureStore, own: Lease) -> None:
    """It also takes the lease of a store that has been emptied."""
    while True:
        if (found := await read_lease(store)) and not found.is_same(own):
            raise LeaseHeld(f"Another trainer has taken over this store: {found}.")
        if await _replace(store, found, replace(own, renewed_at=system_clock())):
            return


async def release(store: FeatureStore, own: Lease, left: Lease | None) -> None:
    """Leave `left` in the place of the lease, unless another trainer has it by now."""
    if (found := await read_lease(store)) and found.is_same(own):
        await _replace(store, found, left)


async def _next_change(store: FeatureStore, lease: Lease) -> Lease | None:
    deadline = time.monotonic() + EXPIRY_SECONDS
    while (found := await read_lease(store)) == lease and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return found


async def _replace(store: FeatureStore, expected: Lease | None, new: Lease | None) -> bool:
    (old,) = await store.backend.read("state", [_KEY])
    swap = CompareAndSwap(_KEY, ITEMS, old, msgspec.json.encode(new))
    return _decode(old) == expected and not await store.backend.swap("state", [swap])


def _decode(raw: bytes | None) -> Lease | None:
    found: Lease | None = msgspec.json.decode(raw or b"null", type=Lease | None)
    return found
