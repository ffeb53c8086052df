"""The lease that lets one trainer drain a store. Two trainers would each take entries that the other lacks.

A running trainer renews the lease every few seconds. A second trainer watches it, and takes over once it has not
changed for long enough. The clocks of the two machines therefore need not agree.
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
_CLAIM_TTL = 2 * HOUR  # a trainer that cron runs once an hour keeps its claim for this long after a run
_STATE_KEY = "trainer"


class LeaseHeld(RankdError):
    """Another trainer holds the store's lease."""


class Lease(msgspec.Struct):
    """The trainer that drains a store."""

    state_id: str  # the id of its state folder, which stays the same when the folder moves to another machine
    host: str
    folder: str
    store: str
    pid: int
    every: int | None  # the length of a period, for a trainer that keeps running
    running: bool = True  # False between two runs
    renewed_at: int = 0

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, with its state in {self.folder}"

    def same_holder(self, other: Lease) -> bool:
        """Say whether both leases belong to one state folder on one host."""
        return (self.state_id, self.host, self.folder) == (other.state_id, other.host, other.folder)

    def continues_as(self, other: Lease) -> bool:
        """Say whether the other is this trainer's next run, and not a second trainer with a copy of its state.

        The host may differ, since a container has a new host name for each run. The folder may differ for a project on
        SQLite, which can be moved or copied together with its store.
        """
        if self.state_id != other.state_id:
            return (self.host, self.folder) == (other.host, other.folder)
        return self.folder == other.folder or ("://" not in other.store and self.store != other.store)


def new_lease(state_id: str, folder: str, store: str, every: int | None) -> Lease:
    """Return a lease for this process. It is not stored until it is acquired."""
    return Lease(state_id, socket.gethostname(), folder, store, os.getpid(), every)


async def read_lease(store: FeatureStore) -> Lease | None:
    """Return the stored lease, or None if no trainer has one."""
    return _decode((await store.backend.read("state", [_STATE_KEY]))[0])


async def acquire(store: FeatureStore, own: Lease, *, take_over: bool = False) -> Lease | None:
    """Take the lease and return the one that it replaced, or raise `LeaseHeld`.

    `take_over` ends the claim of a trainer that is between two runs, but never that of a running one.
    """
    while True:
        found = await read_lease(store)
        if found and found.running and not found.same_holder(own):
            later = await _wait_for_change(store, found)
            if later != found:
                if later and later.running:
                    raise LeaseHeld(f"Another trainer is running on this store: {later}. Run one trainer.")
                continue
        elif (
            found and not (found.continues_as(own) or take_over) and abs(system_clock() - found.renewed_at) < _CLAIM_TTL
        ):
            raise LeaseHeld(
                f"Another trainer drained this store at {format_time(found.renewed_at)}: {found}. Run one trainer."
                " If that one is gone, give `rankd retrain --take-over`, or wait until it has been away for two hours."
            )
        if await _swap_lease(store, found, replace(own, renewed_at=system_clock())):
            return found


async def renew(store: FeatureStore, own: Lease) -> None:
    """Renew the lease, or raise `LeaseHeld`. If the store has been emptied, take the lease again."""
    while True:
        if (found := await read_lease(store)) and not found.same_holder(own):
            raise LeaseHeld(f"Another trainer has taken over this store: {found}.")
        if await _swap_lease(store, found, replace(own, renewed_at=system_clock())):
            return


async def release(store: FeatureStore, own: Lease, left: Lease | None) -> None:
    """Replace the lease with `left`, which may be None, unless another trainer has it by now."""
    if (found := await read_lease(store)) and found.same_holder(own):
        await _swap_lease(store, found, left)


async def _wait_for_change(store: FeatureStore, lease: Lease) -> Lease | None:
    """Return the stored lease as soon as it changes, or unchanged once it has expired."""
    deadline = time.monotonic() + EXPIRY_SECONDS
    while (found := await read_lease(store)) == lease and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return found


async def _swap_lease(store: FeatureStore, expected: Lease | None, new: Lease | None) -> bool:
    """Store `new` if the store still holds `expected`, and say whether it did."""
    (old,) = await store.backend.read("state", [_STATE_KEY])
    swap = CompareAndSwap(_STATE_KEY, ITEMS, old, msgspec.json.encode(new))
    return _decode(old) == expected and not await store.backend.swap("state", [swap])


def _decode(raw: bytes | None) -> Lease | None:
    found: Lease | None = msgspec.json.decode(raw or b"null", type=Lease | None)
    return found
