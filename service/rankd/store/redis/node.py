"""The connection to one Redis server, with a circuit breaker and with pipelining for the reads of rankings."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

from hiredis import pack_command
from redis.asyncio import BlockingConnectionPool
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    MasterDownError,
    MovedError,
    ReadOnlyError,
    RedisError,
    ResponseError,
    TryAgainError,
)

from rankd.errors import StoreUnavailable

Command = tuple[Any, ...]

_TIMEOUT_SECONDS = 2.0  # for getting a connection, for connecting, and for each reply
_TIMEOUT_TICKS = 5  # a ranking's timeout is counted in this many parts
_PROBE_PAUSE_SECONDS = 0.1
_WRITE_GRACE_SECONDS = 0.5  # calls other than a ranking's are still tried for this long after the breaker opens
_CLOSED = "Redis is not available: the connection to this node was closed."
_DEMOTED = ReadOnlyError, MasterDownError  # the errors of a server that is no longer the primary


class Moved(StoreUnavailable):
    """The key belongs to another node of the cluster, so the command was not run."""

    def __init__(self, message: str, slot: int, host: str, port: int) -> None:
        super().__init__(message)
        self.slot, self.host, self.port = slot, host, port


class CrossSlot(StoreUnavailable):
    """The server needs all keys of a command to share a hash tag, so the command was not run."""


class ErrorReply(StoreUnavailable):
    """The server is reachable, and it answered with an error."""


class _QueuedRead(NamedTuple):
    """The commands of one ranking, and the future that receives their replies."""

    commands: Sequence[Command]
    replies: asyncio.Future[list[Any]]


class RedisNode:
    """One Redis server behind a circuit breaker.

    The breaker opens when a connection fails or a ranking's timeout passes. While it is open, rankings fail at once and
    a background task pings the server. Any reply closes the breaker.
    """

    def __init__(self, options: dict[str, Any], ranking_timeout: float) -> None:
        """`options` are redis-py's connection options, and `ranking_timeout` is in seconds."""
        timeouts: dict[str, Any] = dict.fromkeys(
            ["timeout", "socket_timeout", "socket_connect_timeout"], _TIMEOUT_SECONDS
        )
        options = {**options, "protocol": 2}
        self._pool = BlockingConnectionPool(**(timeouts | options))
        self._pool.make_connection()  # this checks the options without connecting
        self.host = options.get("host")
        self._ranking_timeout = ranking_timeout
        self._round_trips = 0
        self._breaker_open_since: float | None = None
        self._breaker_reason = ""
        self._probing = False
        self._closed = False
        self._queued: list[_QueuedRead] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: set[object] = set()
        self._stale_connections: set[object] = set()  # these may lead to a demoted primary

    async def close(self) -> None:
        """Fail the calls that are waiting, and disconnect. A node that has left its cluster is closed while in use."""
        self._closed = True
        self._breaker_open_since = None
        queued, self._queued = self._queued, []
        _fail(queued, StoreUnavailable(_CLOSED))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._pool.disconnect()

    @property
    def is_available(self) -> bool:
        """Whether the circuit breaker lets rankings through."""
        return self._breaker_open_since is None

    async def call(self, commands: Sequence[Command]) -> list[Any]:
        """Run the commands in one round trip and return their replies. An error reply is raised."""
        open_since = self._breaker_open_since
        if open_since is not None and time.monotonic() > open_since + _WRITE_GRACE_SECONDS:
            raise StoreUnavailable(self._breaker_reason)
        replies = await self.round_trip(commands)
        if any(isinstance(reply, _DEMOTED) for reply in replies):
            replies = await self.round_trip(commands)  # a new connection may reach the new primary
        if error := _first_error(replies):
            raise _translate(error)
        return replies

    def call_for_ranking(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """Queue a ranking's reads. The future fails if Redis is silent for longer than the ranking timeout.

        All reads that are queued in one turn of the event loop share a pipeline, because a round trip costs more than
        the commands in it.
        """
        if self._breaker_open_since is not None:
            raise StoreUnavailable(self._breaker_reason)
        if not self._queued:
            self._spawn(self._send_queued())
        replies = asyncio.get_running_loop().create_future()
        self._queued.append(_QueuedRead(commands, replies))
        return replies

    async def round_trip(self, commands: Sequence[Command]) -> list[Any]:
        """Send the commands even if the breaker is open. A command that Redis refuses has the error as its reply."""
        replies: list[Any] = []
        try:
            connection = await self._pool.get_connection()
            try:
                self._connections.add(connection)
                if connection in self._stale_connections:
                    self._stale_connections.remove(connection)
                    await connection.disconnect()  # sending connects it again
                await connection.send_packed_command(b"".join(map(pack_command, commands)))
                for _ in commands:
                    try:
                        replies.append(await connection.read_response())
                    except ResponseError as refusal:
                        replies.append(refusal)
                        if isinstance(refusal, _DEMOTED):
                            self._stale_connections |= self._connections
            except BaseException:
                await connection.disconnect()  # its next user would otherwise read the replies that are left
                raise
            finally:
                await self._pool.release(connection)
        except (RedisError, OSError) as error:
            failure = _translate(error)
            self._open_breaker(str(failure))
            raise failure from None
        self._round_trips += 1
        self._breaker_open_since = None
        return replies

    async def _send_queued(self) -> None:
        """Send the queued reads as one pipeline, and hand each ranking its own replies."""
        reads, self._queued = self._queued, []
        loop = asyncio.get_running_loop()
        tick_seconds = self._ranking_timeout / _TIMEOUT_TICKS
        timer: asyncio.TimerHandle

        def tick(ticks_left: int, round_trips: int) -> None:
            """Count the timeout down, and start it again if the server has answered any other call meanwhile.

            It is counted in ticks so that a stall of this process uses up only one, and is not blamed on Redis.
            """
            nonlocal timer
            ticks_left = ticks_left - 1 if round_trips == self._round_trips else _TIMEOUT_TICKS
            if ticks_left:
                timer = loop.call_later(tick_seconds, tick, ticks_left, self._round_trips)
            else:
                self._open_breaker(f"Redis is not available: no reply in {self._ranking_timeout * 1000:.0f} ms.")
                _fail(reads, StoreUnavailable(self._breaker_reason))

        timer = loop.call_later(tick_seconds, tick, _TIMEOUT_TICKS, self._round_trips)
        try:
            replies = iter(await self.round_trip([command for read in reads for command in read.commands]))
        except asyncio.CancelledError:
            _fail(reads, StoreUnavailable(_CLOSED))
            raise
        except Exception as failure:
            return _fail(reads, failure)
        finally:
            timer.cancel()
        for read in reads:
            own_replies = [next(replies) for _ in read.commands]
            if error := _first_error(own_replies):
                _fail([read], error)
            elif not read.replies.done():
                read.replies.set_result(own_replies)

    def _open_breaker(self, reason: str) -> None:
        self._breaker_reason = reason
        if self._closed:  # closing breaks the calls in flight, and nothing would ever stop the probe
            return
        self._breaker_open_since = self._breaker_open_since or time.monotonic()
        if not self._probing:
            self._probing = True
            self._spawn(self._probe())

    async def _probe(self) -> None:
        """Ping the server until a reply closes the breaker."""
        task = asyncio.current_task()
        while self._breaker_open_since is not None and task and not task.cancelling():
            with suppress(StoreUnavailable):
                await self.round_trip([("PING",)])
                break
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)
        self._probing = False

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _first_error(replies: list[Any]) -> ResponseError | None:
    for reply in replies:
        if isinstance(reply, ResponseError):
            return reply
    return None


def _translate(error: Exception) -> Exception:
    """Turn one of redis-py's errors into rankd's. Any other error is copied."""
    match error:
        case MovedError():
            return Moved(f"Redis is not available: MOVED {error}", error.slot_id, error.host, error.port)
        case AskError() | TryAgainError():
            return StoreUnavailable("Redis is not available: a slot is moving to another node.")
        case ClusterCrossSlotError():
            return CrossSlot(f"Redis refused a command: CROSSSLOT {error}")
        case ResponseError() if not isinstance(error, ClusterDownError):
            code = f"{error.status_code} " if error.status_code else ""
            return ErrorReply(f"Redis refused a command: {code}{str(error).removeprefix(code)}")
        case RedisError() | OSError():
            return StoreUnavailable(f"Redis is not available: {error}")
    return copy(error)


def _fail(reads: list[_QueuedRead], error: Exception) -> None:
    """Fail the reads that are still waiting. Each gets its own exception, or their tracebacks would pile up in one."""
    for read in reads:
        if not read.replies.done():
            read.replies.set_exception(_translate(error))
