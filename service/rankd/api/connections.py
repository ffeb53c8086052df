"""Limits on the memory, time and descriptors that connections take before a request reaches the application."""

import asyncio
import fcntl
import os
import resource
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from rankd.api.problems import problem
from rankd.settings import Settings

_KEEP_ALIVE = 75  # A load balancer usually keeps a connection for 60 seconds, and it should be the one to close it.
_HEAD_BYTES, _HEADERS = 32_768, 200
_MOST_CONNECTIONS, _MOST_PIPELINED = 10_000, 1000


def raise_descriptor_limit() -> None:
    """Raise the limit on open files. The usual 1,024 is meant for programs that call select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * _MOST_CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 2 * _MOST_CONNECTIONS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # If it is not allowed, fewer connections are kept.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def grow_descriptor_table(size: int) -> None:
    """Make the kernel's table of file descriptors this large now.

    Linux doubles the table on demand, which stalls a process that has threads, just when connections are flooding in.
    """
    with suppress(OSError), Path(os.devnull).open() as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD, size))


class IdleConnections:
    """Tracks the connections that are waiting for their clients, oldest first, with when each began to wait."""

    def __init__(self, settings: Settings) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # A quarter is left for the store, the models and the metrics.
        self.most = _MOST_CONNECTIONS if descriptors < 0 else min(_MOST_CONNECTIONS, descriptors * 3 // 4)
        grow_descriptor_table(self.most)
        self._head_seconds = 2 * settings.body_seconds
        self.awaiting_head: OrderedDict[Connection, float] = OrderedDict()
        self.kept_alive: OrderedDict[Connection, float] = OrderedDict()

    def forget(self, connection: Connection) -> None:
        self.awaiting_head.pop(connection, None)
        self.kept_alive.pop(connection, None)

    def make_room(self) -> None:
        """Close the oldest connection of the commoner kind, so that a flood of silent ones does not evict callers."""
        max(self.kept_alive, self.awaiting_head, key=len).popitem(last=False)[0].transport.abort()

    async def close_overdue(self) -> None:
        """Close the connections that have waited too long. The worker calls this regularly."""
        for waiting, seconds in ((self.awaiting_head, self._head_seconds), (self.kept_alive, _KEEP_ALIVE)):
            while waiting and next(iter(waiting.values())) < monotonic() - seconds:
                waiting.popitem(last=False)[0].transport.abort()


class Connection(HttpToolsProtocol):
    """Adds to uvicorn's protocol what it lacks: limits on a request's head, and on how long a client may be silent."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle: IdleConnections = self.app_state["connections"]
        self._room = _HEAD_BYTES  # The head, or the trailers of a chunked body, may take this many more bytes.
        self._idle.awaiting_head[self] = monotonic()
        if len(self.connections) > self._idle.most:
            self._idle.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        while len(data) > self._room:  # The parser would keep a header of any length, so it gets only what fits.
            fitting, data, self._room = data[: self._room], memoryview(data)[self._room :], 0
            super().data_received(fitting)
            if self.transport.is_closing():
                return
            if not self._room:
                return self._refuse_head()
        self._room -= len(data)
        super().data_received(data)
        if len(self.pipeline) > _MOST_PIPELINED:
            self.transport.abort()
        elif len(self.headers or ()) > _HEADERS:
            self._refuse_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._idle.kept_alive.pop(self, None) is not None:
            self._idle.awaiting_head[self] = monotonic()

    def on_headers_complete(self) -> None:
        if len(self.headers) > _HEADERS:
            self._refuse_head()
            raise ValueError("too many headers")  # This stops the parser.
        self._idle.forget(self)
        self._room = _HEAD_BYTES
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = _HEAD_BYTES
        super().on_body(body)

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        else:  # uvicorn would start a timer for each reply, which any byte from the client would cancel.
            self._wait_for_client()
            if not self.transport.is_closing():
                self.flow.resume_reading()

    def pause_writing(self) -> None:
        """Count a client that does not read its replies as idle."""
        self._wait_for_client()
        super().pause_writing()

    def _wait_for_client(self) -> None:
        if self in self.connections:
            self._idle.forget(self)
            self._idle.kept_alive[self] = monotonic()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _refuse_head(self) -> None:
        if self.transport.is_closing():
            return
        reply = problem(431, f"A request may have {_HEADERS} headers, and {_HEAD_BYTES} bytes with its first line.")
        headers = b"".join(b"%s: %s\r\n" % header for header in [*reply.raw_headers, (b"connection", b"close")])
        self.transport.write(STATUS_LINE[431] + headers + b"\r\n" + reply.body)
        self.transport.close()
