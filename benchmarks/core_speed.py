"""A gauge of one core's speed, for benchmarks that offer a share of a worker's capacity.

A core of a shared machine runs at little more than half its speed while a neighbour uses its other hardware thread, and
it changes between the two states every few seconds. What was half of the capacity a moment ago is then all of it.
The gauge times a fixed loop that has nothing to do with rankd, so a slower rankd cannot lower its own load.
"""

import os
import statistics
import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

import numpy as np

PAUSE, SAMPLES = 0.025, 8  # the loop takes under 1% of the core, and the speed is a median over 0.2 s


class CoreSpeed:
    def __init__(self, path):
        self._shared = np.memmap(path, np.float64, "r+", shape=2)

    def speed(self):
        """The core's speed now, as a multiple of its speed when the gauge started."""
        return float(self._shared[0])

    def elapsed(self):
        """The seconds that the core would have needed at its first speed for all that it could have done since."""
        return float(self._shared[1])

    def measure_for_ever(self):
        samples, first, last = deque(maxlen=SAMPLES), None, time.monotonic()
        while True:
            time.sleep(PAUSE)
            start = time.thread_time()
            sum(range(12_000))
            samples.append(time.thread_time() - start)
            now = time.monotonic()
            if len(samples) == SAMPLES:
                first = first or statistics.median(samples)
                speed = first / statistics.median(samples)
                self._shared[:] = speed, self.elapsed() + speed * (now - last)
            last = now


@contextmanager
def gauging(core):
    """Yield the CoreSpeed of this core, which another process keeps up to date."""
    with NamedTemporaryFile() as file:
        file.truncate(16)
        gauge = CoreSpeed(file.name)
        with subprocess.Popen([sys.executable, __file__, file.name, str(core)]) as process:
            try:
                while not gauge.speed():
                    assert process.poll() is None, "the gauge has ended"
                    time.sleep(PAUSE)
                yield gauge
            finally:
                process.kill()


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[2])])
    CoreSpeed(sys.argv[1]).measure_for_ever()
