"""Requests that arrive on a schedule, whether or not the earlier ones have been answered."""

import asyncio
import json
import random
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil
import uvloop


class Answer(NamedTuple):
    sent: float  # when it was due
    seconds: float
    status: int  # 0 if the connection failed
    degraded: bool
    retry_after: bool


def requests(count, candidates, items=200, users=80):
    choose = random.Random(candidates)
    bodies = (
        {
            "user_id": f"u{choose.randrange(users)}",
            "candidates": [f"a{k}" for k in choose.sample(range(items), candidates)],
        }
        for _ in range(count)
    )
    return [json.dumps(body).encode() for body in bodies]


class SteadyCore:
    """Stands for a gauge of the worker's core (benchmarks/core_speed.py) where its speed does not matter."""

    elapsed = staticmethod(time.monotonic)

    def speed(self):
        return 1


class Traffic:
    """Rates are for a second of the `core` at its first speed, so a share of the capacity stays that share."""

    def __init__(self, port, bodies, *, reuse=True, core=None):
        self.core = core or SteadyCore()
        head = b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        self._port, self._messages, self._reuse = port, [head % len(body) + body for body in bodies], reuse
        self._idle, self.answers = [], []

    async def _ask(self, due):
        status, head, body = 0, b"", b""
        try:
            async with asyncio.timeout(20):
                reader, writer = (
                    self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
                )
                writer.write(random.choice(self._messages))
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
            status = int(head[9:12])
            self._idle.append((reader, writer)) if self._reuse else writer.close()
        except OSError, EOFError:
            pass
        degraded = status == 200 and b'"degraded":[]' not in body
        self.answers.append(Answer(due, time.monotonic() - due, status, degraded, b"retry-after" in head))

    async def _arrive(self, rate, stop):
        due, gaps = time.monotonic(), random.Random(0)
        async with asyncio.TaskGroup() as group:
            while not stop.is_set():
                due += gaps.expovariate(rate * self.core.speed())
                await asyncio.sleep(max(0, due - time.monotonic()))
                group.create_task(self._ask(due))
        self._hang_up()

    def _hang_up(self):
        while self._idle:
            self._idle.pop()[1].close()

    @contextmanager
    def arriving(self, rate):
        """Yields the list that the answers go to."""
        self.answers, stop = [], threading.Event()
        thread = threading.Thread(target=lambda: uvloop.run(self._arrive(rate, stop)))
        thread.start()
        try:
            yield self.answers
        finally:
            stop.set()
            thread.join()

    def capacity(self, seconds, callers=8):
        """Answers a second for callers that each wait for theirs."""

        async def caller(end):
            while (now := time.monotonic()) < end:
                await self._ask(now)

        async def run():
            await asyncio.gather(*(caller(time.monotonic() + seconds) for _ in range(callers)))
            self._hang_up()

        self.answers, start = [], self.core.elapsed()
        uvloop.run(run())
        return sum(answer.status == 200 for answer in self.answers) / (self.core.elapsed() - start)


def p99(answers):
    """In milliseconds, of the successful ones."""
    return float(np.percentile([answer.seconds for answer in answers if answer.status == 200], 99)) * 1000


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6
