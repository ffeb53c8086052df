"""Work that must not hold up requests: it runs on a thread that gives way to them."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_NICENESS = 12  # about a fifteenth of a busy core


class BackgroundThread:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "rankd-background", _give_way)

    async def run[T](self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def _give_way() -> None:
    if sys.platform == "linux":  # elsewhere it would slow the whole process
        own = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, own, min(19, os.getpriority(os.PRIO_PROCESS, own) + _NICENESS))
