"""Running the application under uvicorn."""

import asyncio
import os
import signal
import socket
import sys
from tempfile import TemporaryDirectory

import uvicorn

from rankd.api import logs
from rankd.api.access import Access
from rankd.bundles.remote import open_models
from rankd.clock import read_clock
from rankd.errors import RankdError, StoreUnavailable
from rankd.settings import read_settings
from rankd.store import open_store

_SHARED = "/dev/shm"


def serve(host: str, port: int, workers: int, *, no_auth: bool = False) -> None:
    """Workers read their settings from the environment."""
    if no_auth:
        os.environ["RANKD_NO_AUTH"] = "1"
    read_clock((settings := read_settings()).clock)
    Access(settings).check_address(host)
    open_models(settings.models, refresh=False)
    asyncio.run(_check_store(settings.store))
    check_port(host, port)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again after its graceful stop
    # In memory: a write to a mapped file on a disk can wait for that disk, as while a bundle is published.
    with TemporaryDirectory(prefix="rankd-metrics-", dir=_SHARED if os.access(_SHARED, os.W_OK) else None) as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # before prometheus_client is first imported
        uvicorn.run(
            "rankd.api.app:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            loop="uvloop",
            http="httptools",
            ws="none",
            log_config=logs.CONFIG,
            timeout_graceful_shutdown=10,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than a load balancer's usual 60 s, so that it closes first
        )


async def _check_store(location: str) -> None:
    """A wrong setting stops the command with one message, not each worker with a traceback."""
    store = open_store(location)
    try:
        await store.changes(None)
    except StoreUnavailable:
        pass  # it may come up later
    finally:
        await store.close()


def check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise RankdError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --port.") from None
