"""Admission control: when a worker starts each ranking, and which ones it sheds under overload.

Scoring holds the event loop, so excess load would otherwise wait unseen in the sockets. Here it waits in queues, where
its age is known and `queue.py` can decide what to refuse, and health checks still get their turn.

Small requests start in groups of a few milliseconds' work. A group shares one round trip to the store, and takes each
step together, while that step's code and weights are in the processor's cache. Large requests start one at a time.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from time import monotonic, thread_time
from types import coroutine
from typing import Any

from rankd.api.queue import ControlledQueue
from rankd.errors import Overloaded

_GROUP_SECONDS = 0.010  # A group is sized to take this much processor time.
_MAX_GROUP_SIZE = 32
_TURNS_PER_GROUP = 8  # A ranking needs about this many turns of the event loop.
_MAX_ACCEPTING_TURNS = 64
_COST_SMOOTHING = 0.1
# So few waiting requests never count as an overload, however slow the model is.
_FEW_SMALL, _FEW_LARGE = 8, 16

_REFUSAL = "The worker has more requests than it can answer in time."

# A waiting request's ticket resolves to whether it may start. It never holds an exception, which would form a reference
# cycle with the request's frame and so keep the body in memory.
Ticket = asyncio.Future[bool]


def _release(queue: ControlledQueue[Ticket], most: int) -> list[Ticket]:
    """Start up to `most` requests, and refuse those that the queue gives up. Return the tickets that were started."""
    started, refused = ([ticket for ticket in tickets if not ticket.done()] for tickets in queue.take(most))
    for ticket in refused:
        ticket.set_result(False)
    for ticket in started:
        ticket.set_result(True)
    return started


class SmallLane:
    """Starts small requests in groups.

    While there are requests, `_on_turn` runs once in every turn of the event loop and decides whether a group starts.
    """

    def __init__(self, target: float) -> None:
        self._queue = ControlledQueue[Ticket](target, _FEW_SMALL)
        self._turns_until_idle = 0
        self._arrived = False  # whether a request has joined the queue in this turn
        self._accepting_turns = 0  # how many turns in a row were left to arriving requests
        self._turns_left_to_group = 0
        self._group_started = 0.0
        self._group_size = 1
        self._running = 0  # requests of any group that have not ended
        self._cost = _GROUP_SECONDS / 4  # a moving average of one request's processor time
        self._timed: list[Ticket] = []  # Only the last request of each group is timed.

    async def run[T](self, work: Callable[[], Awaitable[T]]) -> T:
        """Do the work when its turn comes, which is at once in an idle worker. Raise Overloaded if it is shed."""
        loop = asyncio.get_running_loop()
        idle = not self._turns_until_idle
        self._turns_until_idle = 2
        if idle:
            loop.call_soon(self._on_turn, loop)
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

    def _on_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        arrived, self._arrived = self._arrived, False
        self._turns_left_to_group -= 1
        if self._queue:
            # The loop accepts one connection in each turn, so it gets empty turns until no request is left outside.
            accepting = arrived and self._accepting_turns < _MAX_ACCEPTING_TURNS
            self._accepting_turns = self._accepting_turns + 1 if accepting else 0
            if not (accepting or self._last_group_needs_time()):
                self._start_group()
        else:
            self._turns_until_idle -= 1
        if self._turns_until_idle:
            loop.call_soon(self._on_turn, loop)

    def _last_group_needs_time(self) -> bool:
        """Groups that piled up behind the store would all be late, so the next one waits for the last.

        It waits only briefly, because the store may be slow, and other work can make the loop's turns long.
        """
        piling_up = self._running > self._group_size and len(self._queue) > _FEW_SMALL
        return (self._turns_left_to_group > 0 or piling_up) and monotonic() < self._group_started + _GROUP_SECONDS

    def _start_group(self) -> None:
        self._turns_left_to_group = _TURNS_PER_GROUP
        self._group_started = monotonic()
        self._group_size = max(1, min(_MAX_GROUP_SIZE, int(_GROUP_SECONDS / self._cost)))
        self._timed = _release(self._queue, self._group_size)[-1:]

    @coroutine
    def _measure[T](self, work: Awaitable[T]) -> Generator[Any, Any, T]:
        """Await the work step by step, and add the processor time of its own steps to the average cost.

        The time from its start to its end would include other tasks, and so shrink the groups beside a large body.
        """
        steps, spent, sent = work.__await__(), 0.0, None
        resume: Callable[[Any], Any] = steps.send
        while True:
            start = thread_time()
            try:
                awaited = resume(sent)
            except StopIteration as end:
                self._cost += _COST_SMOOTHING * (spent + thread_time() - start - self._cost)
                self._cost = max(self._cost, _GROUP_SECONDS / _MAX_GROUP_SIZE / 2)  # A coarse clock can read zero.
                result: T = end.value
                return result
            spent += thread_time() - start
            try:
                resume, sent = steps.send, (yield awaited)
            except BaseException as error:
                resume, sent = steps.throw, error


class LargeLane:
    """Starts one large request at a time, so that together they never take more than half of the worker."""

    def __init__(self, target: float) -> None:
        self._queue = ControlledQueue[Ticket](target, _FEW_LARGE)
        self._running: Ticket | None = None

    async def run[T](self, work: Callable[[], Awaitable[T]]) -> T:
        """Do the work when its turn comes. Raise Overloaded if it is shed."""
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
