"""The rule for refusing load, on a simulated worker whose clock the test moves."""

import random
from collections import deque

import numpy as np
import pytest

from rankd.api.queue import ControlledQueue

TARGET, FEW, COST = 0.060, 8, 0.003  # a worker that answers 333 requests a second
GROUP, REFUSAL_COST = 3, 0.0001


class Worker:
    """A request is the moment when it was sent."""

    def __init__(self, cost=COST, group=GROUP):
        self.now, self.cost, self.group = 0.0, cost, group
        self.queue = ControlledQueue(TARGET, FEW, lambda: self.now)
        self.latencies, self.refused = [], []

    def step(self):
        """Returns how many callers got a reply."""
        started, refused = self.queue.take(self.group)
        self.now += len(started) * self.cost + len(refused) * REFUSAL_COST
        self.latencies += [self.now - sent for sent in started]
        self.refused += [(sent, self.now - sent) for sent in refused]
        return len(started) + len(refused)

    def under_load(self, load, seconds, stalls=()):
        """Random arrivals at `load` times its capacity. Each stall is a moment and a length."""
        gaps, due, arrivals, stalls = random.Random(0), self.now, deque(), deque(stalls)
        while (due := due + gaps.expovariate(load / self.cost)) < self.now + seconds:
            arrivals.append(due)
        while arrivals or self.queue:
            if stalls and self.now >= stalls[0][0]:
                self.now += stalls.popleft()[1]
            if not self.queue:
                self.now = max(self.now, arrivals[0])
            while arrivals and arrivals[0] <= self.now:
                self.queue.add(arrivals.popleft())
            self.step()
        return self

    def serve(self, callers, seconds, stall=0):
        """Each caller sends again as soon as it has a reply."""
        while self.now < seconds or self.queue:
            for _ in range(callers * (self.now < seconds)):
                self.queue.add(self.now)
            if self.now > 1:
                self.now, stall = self.now + stall, 0
            callers = self.step()
        return self

    def p99(self):
        return np.percentile(self.latencies, 99)


@pytest.mark.parametrize(("load", "stall"), [(0.5, 0.1), (0.5, 0.4), (0.5, 0.9), (0.5, 2), (0.8, 0.3)])
def test_a_worker_with_spare_capacity_refuses_nothing_after_a_stall(load, stall):
    worker = Worker().under_load(load, 20, [(2, stall), (9, stall), (15, stall)])
    assert max(worker.latencies) > stall * 0.9
    assert worker.refused == []


@pytest.mark.parametrize("load", [1.5, 3, 5])
def test_under_overload_most_of_capacity_is_answered_in_time(load):
    worker = Worker().under_load(load, 10)
    assert len(worker.latencies) * COST / 10 > 0.85
    assert worker.p99() < 0.1
    assert max(waited for _, waited in worker.refused) < 1 + 3 * TARGET


def test_refusals_come_soon_once_the_overload_is_known():
    assert max(waited for sent, waited in Worker().under_load(3, 10).refused if sent > 4) < 2 * TARGET


def test_refusing_ends_with_the_overload():
    worker = Worker().under_load(3, 5)
    refused = len(worker.refused)
    assert len(worker.under_load(0.5, 5, [(worker.now + 1, 0.4)]).refused) == refused > 0


@pytest.mark.parametrize(("callers", "refused"), [(8, False), (40, True)])
def test_a_few_callers_are_never_refused_however_slow_the_model(callers, refused):
    assert bool(Worker(cost=0.5, group=1).serve(callers, 60).refused) == refused


def test_callers_whose_queue_is_within_the_target_are_not_refused_after_a_stall():
    assert Worker().serve(16, 10, stall=0.4).refused == []


@pytest.mark.parametrize(("cost", "group"), [(COST, GROUP), (0.012, 1), (0.05, 1)])
def test_callers_that_retry_at_once_do_not_take_the_workers_time(cost, group):
    worker = Worker(cost, group).serve(256, 10)
    assert len(worker.latencies) * cost / worker.now > 0.85
    assert worker.p99() < 0.25
