"""The rule for refusing load: controlled delay (CoDel) with adaptive LIFO, as in Facebook's "Fail at Scale".

A queue that drains, however long a burst or a stall has made it, refuses nothing. Only a standing queue does.
"""

from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic

_INTERVAL = 1.0  # seconds of congestion that make an overload, and the longest that a refusal is held back
_DRAINED = 0.75  # a queue that ends an interval below this share of its peak is draining
_REFUSALS_PER_START = 4
_SMOOTHING = 0.2


class ControlledQueue[T]:
    """Requests that wait for their turn.

    The queue is congested while it holds more than `few` requests and would take over `target` seconds to serve. The
    newest then go first, so that most are still answered in time. Once it has been congested for a whole interval
    without draining, those that have waited longer than `target` are refused.
    """

    def __init__(self, target: float, few: int, clock: Callable[[], float] = monotonic) -> None:
        self._target, self._few, self._clock = target, few, clock
        self._waiting: deque[tuple[float, T]] = deque()
        self._expired: deque[tuple[float, T]] = deque()
        self._interval_ends: float | None = None  # while it is congested
        self._peak, self._standing_until = 0, -inf
        self._pace = 0.0  # seconds for each request, while others wait
        self._last_take, self._last_started = 0.0, 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._expired)

    def add(self, request: T) -> None:
        self._waiting.append((self._clock(), request))

    def take(self, most: int) -> tuple[list[T], list[T]]:
        """Up to `most` requests to start, and those to refuse."""
        now, waiting = self._clock(), self._waiting
        if self._last_started:
            self._pace += _SMOOTHING * ((now - self._last_take) / self._last_started - self._pace)
        congested = len(self) > self._few and len(self) * self._pace > self._target
        overloaded = congested and self._is_standing(now)
        next_one = waiting.pop if congested else waiting.popleft
        started = [next_one()[1] for _ in range(min(most, len(waiting)))]
        while overloaded and waiting and now - waiting[0][0] > self._target:
            self._expired.append(waiting.popleft())
        refused = self._refusals(len(started), now)
        self._last_take, self._last_started = now, len(started) if self else 0
        if not (congested and self):
            self._interval_ends = None
        return started, refused

    def _is_standing(self, now: float) -> bool:
        """Whether the congestion has lasted for an interval without draining."""
        standing = now < self._standing_until
        self._peak = max(self._peak, len(self))
        if self._interval_ends is None or now >= self._interval_ends:
            standing |= self._interval_ends is not None and len(self) > _DRAINED * self._peak
            self._interval_ends, self._peak = now + _INTERVAL, len(self)
        if standing:  # refusals can empty the queue for a moment, which does not end the overload
            self._standing_until = now + _INTERVAL / 4 + 2 * self._pace
        return standing

    def _refusals(self, started: int, now: float) -> list[T]:
        """Refusals are paced by the answers, or callers that retry at once would have the worker do little else."""
        expired, refused = self._expired, list[T]()
        allowed = started * _REFUSALS_PER_START if started else len(expired)
        while expired and (len(refused) < allowed or now - expired[0][0] > _INTERVAL):
            refused.append(expired.popleft()[1])
        return refused
