"""Keeping the trainer's lease alive in the background, while the main thread fits for minutes."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rankd.errors import RankdError
from rankd.store import lease
from rankd.store.feature_store import FeatureStore


@contextmanager
def renewing(own: lease.Lease, connect: Callable[[], FeatureStore]) -> Iterator[None]:
    """Renew the lease from another thread, over one connection to the store, until the block ends."""
    stop = threading.Event()
    thread = threading.Thread(target=_renew_until, args=[stop, own, connect], name="rankd-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _renew_until(stop: threading.Event, own: lease.Lease, connect: Callable[[], FeatureStore]) -> None:
    async def renew_until_stopped() -> None:
        store = connect()
        try:
            await lease.renew(store, own)
            while not await asyncio.to_thread(stop.wait, lease.RENEWAL_SECONDS):
                await lease.renew(store, own)
        finally:
            await store.close()

    # After an error it connects again. The trainer learns of a lost lease from `confirm_lease`, before its next write.
    while not stop.wait(lease.RENEWAL_SECONDS):
        with suppress(RankdError):
            asyncio.run(renew_until_stopped())
