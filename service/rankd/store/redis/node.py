"""One Redis server, behind a breaker."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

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
Waiting = list[tuple[Sequence[Command], asyncio.Future[list[Any]]]]

_TIMEOUT = 2.0  # seconds, for any call
_TICKS = 5
_DEMOTED = ReadOnlyError, MasterDownError
_PROBE_PAUSE, _WRITES_GIVE_UP = 0.1, 0.5


class Moved(StoreUnavailable):
    """Another node of the cluster has the key. Nothing was done."""

    def __init__(self, message: str, slot: int, host: str, port: int) -> None:
        super().__init__(message)
        self.slot, self.host, self.port = slot, host, port


class CrossSlot(StoreUnavailable):
    """The server wants the keys of one command to share a hash tag. Nothing was done."""


class ErrorReply(StoreUnavailable):
    """The server is there, and answered with an error."""


def _failure(error: Exception) -> Exception:
    """The error that a caller sees for one of redis-py's."""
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


class RedisNode:
    """The breaker opens when the server fails or keeps a ranking waiting, and closes at its next reply."""

    def __init__(self, options: dict[str, Any], patience: float) -> None:
        timeouts: dict[str, Any] = dict.fromkeys(["timeout", "socket_timeout", "socket_connect_timeout"], _TIMEOUT)
        options = {**options, "protocol": 2}
        self._pool = BlockingConnectionPool(**(timeouts | options))
        self._pool.make_connection()  # it does not connect, but it checks the options
        self.host = options.get("host")
        self._patience, self._replies = patience, 0
        self._open_since: float | None = None
        self._reason, self._probing = "", False
        self._waiting: Waiting = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: set[object] = set()
        self._stale: set[object] = set()  # connections that may lead to a demoted primary

    async def close(self) -> None:
        self._open_since = None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._pool.disconnect()

    @property
    def answers(self) -> bool:
        return self._open_since is None

    async def call(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip."""
        if self._open_since is not None and time.monotonic() > self._open_since + _WRITES_GIVE_UP:
            raise StoreUnavailable(self._reason)
        replies = await self.exchange(commands)
        if any(isinstance(reply, _DEMOTED) for reply in replies):
            replies = await self.exchange(commands)  # a new connection may reach the new primary
        for error in (reply for reply in replies if isinstance(reply, ResponseError)):
            raise _failure(error)
        return replies

    def quickly(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """For a ranking. Those of one turn of the event loop share a round trip, which costs more than its commands."""
        if self._open_since is not None:
            raise StoreUnavailable(self._reason)
        if not self._waiting:
            self._spawn(self._fly())
        self._waiting.append((commands, future := asyncio.get_running_loop().create_future()))
        return future

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """A command that the server refuses has its error as its reply."""
        replies: list[Any] = []
        try:
            connection = await self._pool.get_connection()
            try:
                self._connections.add(connection)
                if connection in self._stale:
                    self._stale.remove(connection)
                    await connection.disconnect()  # sending connects it again
                await connection.send_packed_command(b"".join(map(pack_command, commands)))
                for _ in commands:
                    try:
                        replies.append(await connection.read_response())
                    except ResponseError as refusal:
                        replies.append(refusal)
                        if isinstance(refusal, _DEMOTED):
                            self._stale |= self._connections
            except BaseException:
                await connection.disconnect()  # or its next user would read the replies that are left
                raise
            finally:
                await self._pool.release(connection)
        except (RedisError, OSError) as error:
            self._trip(str(failure := _failure(error)))
            raise failure from None
        self._replies, self._open_since = self._replies + 1, None
        return replies

    async def _fly(self) -> None:
        waiting, self._waiting, loop = self._waiting, [], asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def tick(left: int, replies: int) -> None:
            """Patience runs out in ticks, so that time for which this process was busy counts as one at most."""
            nonlocal timer
            if left := _TICKS if replies != self._replies else left - 1:
                timer = loop.call_later(self._patience / _TICKS, tick, left, self._replies)
            else:
                self._trip(f"Redis is not available: no reply in {self._patience * 1000:.0f} ms.")
                _fail(waiting, StoreUnavailable(self._reason))

        timer = loop.call_later(self._patience / _TICKS, tick, _TICKS, self._replies)
        try:
            replies = iter(await self.exchange([command for commands, _ in waiting for command in commands]))
        except Exception as error:
            return _fail(waiting, error)
        finally:
            timer.cancel()
        for entry in waiting:
            own = [next(replies) for _ in entry[0]]
            if refusals := [reply for reply in own if isinstance(reply, ResponseError)]:
                _fail([entry], refusals[0])
            elif not entry[1].done():
                entry[1].set_result(own)

    def _trip(self, reason: str) -> None:
        self._reason, self._open_since = reason, self._open_since or time.monotonic()
        if not self._probing:
            self._probing = True
            self._spawn(self._probe())

    async def _probe(self) -> None:
        task = asyncio.current_task()
        while self._open_since is not None and task and not task.cancelling():
            with suppress(StoreUnavailable):
                await self.exchange([("PING",)])
                break
            await asyncio.sleep(_PROBE_PAUSE)
        self._probing = False

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.get_running_loop().create_task(work))
        task.add_done_callback(self._tasks.discard)


def _fail(waiting: Waiting, error: Exception) -> None:
    for _, future in waiting:
        if not future.done():
            future.set_exception(_failure(error))  # one for each, or their tracebacks would pile up
