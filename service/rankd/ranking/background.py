"""A low-priority thread for work that must not hold up requests, such as loading a model."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_NICENESS = 12  # This leaves the thread about a fifteenth of a busy core.


class BackgroundThread:
    """Runs one function at a time, at a lower priority than the event loop's."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "rankd-background", _lower_priority)

    async def run[T](self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere this would slow the whole process.
        own = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, own, min(19, os.getpriority(os.PRIO_PROCESS, own) + _NICENESS))
