"""The rule for load shedding: controlled delay (CoDel) with adaptive LIFO, as in Facebook's "Fail at Scale".

A queue that is draining refuses nothing, however long a burst or a stall has made it. Only a standing queue does.
"""

from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic

_INTERVAL = 1.0  # This many seconds of congestion make an overload. No refusal is held back for longer.
_DRAINED = 0.75  # A queue that ends an interval below this share of its peak is draining.
_PATIENCE = 2 / 3  # Under overload, a request waits this share of the target, which leaves it time to be answered.
_REFUSALS_PER_START = 4
_SMOOTHING = 0.2


class ControlledQueue[T]:
    """Holds requests until they are started or refused.

    The queue is congested while it holds more than `few` requests and would take over `target` seconds to serve. The
    newest then go first, so that most are still answered in time. Once it has been congested for a whole interval
    without draining, those that have waited for most of `target` are refused.
    """

    def __init__(self, target: float, few: int, clock: Callable[[], float] = monotonic) -> None:
        self._target, self._few, self._clock = target, few, clock
        self._waiting: deque[tuple[float, T]] = deque()
        self._expired: deque[tuple[float, T]] = deque()
        self._interval_ends: float | None = None  # It is None unless the queue is congested.
        self._peak, self._standing_until = 0, -inf
        self._seconds_per_request = 0.0  # a moving average, taken while other requests wait
        self._last_take, self._last_started = 0.0, 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._expired)

    def add(self, request: T) -> None:
        self._waiting.append((self._clock(), request))

    def take(self, most: int) -> tuple[list[T], list[T]]:
        """Return up to `most` requests to start, and the requests to refuse."""
        now, waiting = self._clock(), self._waiting
        if self._last_started:
            self._seconds_per_request += _SMOOTHING * (
                (now - self._last_take) / self._last_started - self._seconds_per_request
            )
        congested = len(self) > self._few and len(self) * self._seconds_per_request > self._target
        overloaded = congested and self._is_standing(now)
        next_one = waiting.pop if congested else waiting.popleft
        started = [next_one()[1] for _ in range(min(most, len(waiting)))]
        while overloaded and waiting and now - waiting[0][0] > _PATIENCE * self._target:
            self._expired.append(waiting.popleft())
        refused = self._refusals(len(started), now)
        self._last_take, self._last_started = now, len(started) if self else 0
        if not (congested and self):
            self._interval_ends = None
        return started, refused

    def _is_standing(self, now: float) -> bool:
        """Say whether the congestion has lasted for an interval without draining."""
        standing = now < self._standing_until
        self._peak = max(self._peak, len(self))
        if self._interval_ends is None or now >= self._interval_ends:
            standing |= self._interval_ends is not None and len(self) > _DRAINED * self._peak
            self._interval_ends, self._peak = now + _INTERVAL, len(self)
        if standing:  # Refusals can empty the queue for a moment, which does not end the overload.
            self._standing_until = now + _INTERVAL / 4 + 2 * self._seconds_per_request
        return standing

    def _refusals(self, started: int, now: float) -> list[T]:
        """Return a few expired requests for each one that was started.

        Without this pacing, callers that retry at once would leave the worker little time for anything but refusing.
        """
        expired, refused = self._expired, list[T]()
        allowed = started * _REFUSALS_PER_START if started else len(expired)
        while expired and (len(refused) < allowed or now - expired[0][0] > _INTERVAL):
            refused.append(expired.popleft()[1])
        return refused
