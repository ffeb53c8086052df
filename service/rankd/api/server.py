"""Running the application under uvicorn."""

import asyncio
import fcntl
import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import uvicorn

from rankd.api import logs
from rankd.api.access import AccessControl
from rankd.api.connections import Connection, raise_descriptor_limit
from rankd.clock import read_clock
from rankd.errors import RankdError, StoreUnavailable
from rankd.registry.remote import open_registry
from rankd.settings import read_settings
from rankd.store.session import store_session

_SHARED, _METRICS = "/dev/shm", "rankd-metrics-"


def serve(host: str, port: int, workers: int, *, no_auth: bool = False) -> None:
    """Check the settings, then serve until a signal stops it. The workers read their settings from the environment."""
    if no_auth:
        os.environ["RANKD_NO_AUTH"] = "1"
    read_clock((settings := read_settings()).clock)
    AccessControl(settings).check_address(host)
    open_registry(settings.models, refresh=False)
    asyncio.run(_check_store(settings.store))
    check_port(host, port)
    raise_descriptor_limit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises the signal again after its graceful stop.
    with _metrics_folder() as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # prometheus_client reads this when it is first imported.
        uvicorn.run(
            "rankd.api.app:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            loop="uvloop",
            http=Connection,
            ws="none",
            log_config=logs.CONFIG,
            timeout_graceful_shutdown=10,
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )


@contextmanager
def _metrics_folder() -> Iterator[str]:
    """Yield a folder in which the workers share their metrics.

    It is in memory, because a write to a mapped file can wait for a busy disk, as while a bundle is published. Its
    owner holds a lock in it, so that the next start can recognise and remove the folder of a service that was killed.
    """
    root = Path(_SHARED if os.access(_SHARED, os.W_OK) else gettempdir())
    for lock in root.glob(f"{_METRICS}*/lock"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid():
                with lock.open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.parent)
    with TemporaryDirectory(prefix=_METRICS, dir=root) as folder, (draft := Path(folder, "new")).open("w") as own:
        fcntl.flock(own, fcntl.LOCK_EX)
        draft.rename(draft.with_name("lock"))
        yield folder


async def _check_store(location: str) -> None:
    """Open the store once, so that a wrong setting gives one message and not a traceback from each worker."""
    async with store_session(location) as store:
        with suppress(StoreUnavailable):  # The store may come up later.
            await store.changes(None)


def check_port(host: str, port: int) -> None:
    """Raise a clear error if the service could not listen at this address."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise RankdError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --port.") from None
