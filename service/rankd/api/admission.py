"""Which rankings a worker takes on, and when.

Scoring holds the event loop, so excess load would wait unseen in the sockets. Here requests start in groups of a few
milliseconds' work. The rest wait in a queue, where their age is known, and health checks get their turn. A group
shares one round trip to the store, and takes each step together, while its code is in the processor's cache.
"""

import asyncio
from collections import deque
from time import monotonic, thread_time

from rankd.errors import Overloaded

_GROUP_WORK, _GROUP_MOST = 0.010, 32  # seconds, and requests
_GROUP_TURNS = 8  # of the loop, which a ranking needs
_FEW = 8  # so few are no overload, however slow the model; they wait up to the deadline
_DEADLINE, _OVERLOAD_LASTS = 1.0, 0.5
_MOST_PAUSES = 64


class Admission:
    """Once the queue's head has waited `limit` seconds, those that have waited half as long are refused."""

    def __init__(self, limit: float) -> None:
        self._limit, self._overloaded_until = limit, 0.0
        self._queue: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._turns, self._pauses, self._arrived = 0, 0, False
        self._rest, self._grouped = 0, 0.0
        self._cpu, self._spent, self._started = thread_time(), 0.0, 0.0

    async def enter(self) -> None:
        loop, idle, self._turns = asyncio.get_running_loop(), not self._turns, 2
        if idle:
            self._started += 1
            loop.call_soon(self._turn, loop)
        else:
            self._arrived = True
            self._queue.append((monotonic(), future := loop.create_future()))
            await future

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        queue, arrived, self._arrived = self._queue, self._arrived, False
        self._rest -= 1
        if queue:
            self._shed(now := monotonic())
            # The loop accepts one connection a turn, so it gets empty turns until no request is left outside.
            self._pauses = self._pauses + 1 if arrived and self._pauses < _MOST_PAUSES else 0
            resting = self._rest > 0 and now < self._grouped + _GROUP_WORK  # other work can make the turns long
            for _ in range(0 if self._pauses or resting else min(len(queue), self._share())):
                self._started, self._rest, self._grouped = self._started + 1, _GROUP_TURNS, now
                if not (future := queue.popleft()[1]).done():
                    future.set_result(None)
        else:
            self._turns -= 1
        if self._turns:
            loop.call_soon(self._turn, loop)

    def _share(self) -> int:
        """From the processor time that a request has taken lately."""
        self._spent, self._cpu = (self._spent + (now := thread_time()) - self._cpu) * 0.95, now
        self._started *= 0.95
        return max(1, min(_GROUP_MOST, int(_GROUP_WORK * self._started / (self._spent or 1))))

    def _shed(self, now: float) -> None:
        queue = self._queue
        overloaded = now < self._overloaded_until or (len(queue) > _FEW and now - queue[0][0] > self._limit)
        while queue and now - queue[0][0] > (self._limit / 2 if overloaded else max(self._limit, _DEADLINE)):
            self._overloaded_until = now + _OVERLOAD_LASTS
            if not (future := queue.popleft()[1]).done():
                future.set_exception(Overloaded("The worker has more requests than it can answer in time."))
