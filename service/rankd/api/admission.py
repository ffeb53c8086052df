"""When a worker starts each ranking.

Scoring holds the event loop, so excess load would wait unseen in the sockets. Here small requests start in groups of a
few milliseconds' work, and large ones one at a time. The rest wait in queues, where their age is known, and health
checks get their turn. A group shares one round trip to the store, and takes each step together, while its code is in
the processor's cache.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from time import monotonic, thread_time
from types import coroutine
from typing import Any

from rankd.api.queue import ControlledQueue
from rankd.errors import Overloaded

_GROUP_WORK, _GROUP_MOST = 0.010, 32  # seconds, and requests
_GROUP_TURNS = 8  # of the loop, which a ranking needs
_MOST_PAUSES = 64
_FEW_SMALL, _FEW_LARGE = 8, 16  # so few waiting requests are no overload, however slow the model

_REFUSAL = "The worker has more requests than it can answer in time."

# Whether the request may start. An exception in it would make a cycle with its frame, and keep the body in memory.
Ticket = asyncio.Future[bool]


def _release(queue: ControlledQueue[Ticket], most: int) -> list[Ticket]:
    """Start some requests and refuse those that are due. Returns the started ones, without any that was cancelled."""
    started, refused = ([ticket for ticket in tickets if not ticket.done()] for tickets in queue.take(most))
    for ticket in refused:
        ticket.set_result(False)
    for ticket in started:
        ticket.set_result(True)
    return started


class SmallLane:
    """Starts requests in groups."""

    def __init__(self, target: float) -> None:
        self._queue = ControlledQueue[Ticket](target, _FEW_SMALL)
        self._turns, self._pauses, self._arrived = 0, 0, False
        self._rest, self._grouped = 0, 0.0
        self._size, self._running = 1, 0  # the latest group's requests, and those of any group that have not ended
        self._cost = _GROUP_WORK / 4  # the processor time that a request has taken lately
        self._timed: list[Ticket] = []  # the last of the latest group

    async def run[T](self, work: Callable[[], Awaitable[T]]) -> T:
        loop, idle, self._turns = asyncio.get_running_loop(), not self._turns, 2
        if idle:
            loop.call_soon(self._turn, loop)
            return await work()
        self._arrived = True
        self._queue.add(ticket := loop.create_future())
        if not await ticket:
            raise Overloaded(_REFUSAL)
        self._running += 1
        try:
            return await (self._measure(work()) if ticket in self._timed else work())
        finally:
            self._running -= 1

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        arrived, self._arrived = self._arrived, False
        self._rest -= 1
        if self._queue:
            # The loop accepts one connection a turn, so it gets empty turns until no request is left outside.
            self._pauses = self._pauses + 1 if arrived and self._pauses < _MOST_PAUSES else 0
            now = monotonic()
            # Groups that pile up behind the store would all be late. The wait is short, since the store may be slow,
            # and other work can make the turns long.
            piling_up = self._running > self._size and len(self._queue) > _FEW_SMALL
            resting = (self._rest > 0 or piling_up) and now < self._grouped + _GROUP_WORK
            if not (self._pauses or resting):
                self._rest, self._grouped = _GROUP_TURNS, now
                self._size = max(1, min(_GROUP_MOST, int(_GROUP_WORK / self._cost)))
                self._timed = _release(self._queue, self._size)[-1:]
        else:
            self._turns -= 1
        if self._turns:
            loop.call_soon(self._turn, loop)

    @coroutine
    def _measure[T](self, work: Awaitable[T]) -> Generator[Any, Any, T]:
        """Await the work, and time its own steps. The loop's whole time would shrink the groups beside a large body."""
        steps, spent, sent = work.__await__(), 0.0, None
        resume: Callable[[Any], Any] = steps.send
        while True:
            start = thread_time()
            try:
                awaited = resume(sent)
            except StopIteration as end:
                self._cost += 0.1 * (spent + thread_time() - start - self._cost)
                self._cost = max(self._cost, _GROUP_WORK / _GROUP_MOST / 2)  # a coarse clock can read no time at all
                result: T = end.value
                return result
            spent += thread_time() - start
            try:
                resume, sent = steps.send, (yield awaited)
            except BaseException as error:
                resume, sent = steps.throw, error


class LargeLane:
    """Starts one request at a time, so that together they never have more than half of the worker."""

    def __init__(self, target: float) -> None:
        self._queue = ControlledQueue[Ticket](target, _FEW_LARGE)
        self._running: Ticket | None = None

    async def run[T](self, work: Callable[[], Awaitable[T]]) -> T:
        self._queue.add(ticket := asyncio.get_running_loop().create_future())
        self._start_next()
        try:
            if not await ticket:
                raise Overloaded(_REFUSAL)
            return await work()
        finally:
            if self._running is ticket:
                self._running = None
                self._start_next()

    def _start_next(self) -> None:
        while self._queue and not self._running:
            self._running = next(iter(_release(self._queue, 1)), None)
