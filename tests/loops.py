"""A simulated site that talks to a store, on a clock that the test moves."""

import asyncio
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import redis
import uvicorn

from rankd.api.app import create_app
from rankd.clock import HOUR
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.settings import Settings
from rankd.store import open_store
from rankd.store.journal import JournalEntry
from rankd_training.jobs.retrain import retrain
from rankd_training.jobs.train import train
from tests.processes import eventually, free_port
from tests.sites import write_files

START = 480_000 * HOUR  # in 2024

CONFIG = """
[data]
label_window = "5m"

[features.user]
user_id = "category"

[features.item]
item_id = "category"

[models.main]
hidden = [16]
dim = 4
"""


FILES = CONFIG.replace("[data]", '[data]\nevents = "events.csv"\nlabel = "clicked"') + "epochs = 2\n"


def export(requests=800, end=START, seed=0):
    """The shop's readers, once a minute until `end`."""
    random = np.random.default_rng(seed)
    items = np.concatenate([random.choice(20, 10, replace=False) for _ in range(requests)])
    return pl.DataFrame(
        {
            "timestamp": (end - 60_000 * np.arange(requests, 0, -1)).repeat(10),
            "user_id": [f"u{user}" for user in random.integers(30, size=requests).repeat(10)],
            "item_id": items,
            "clicked": (random.random(len(items)) < np.take([0.05, 0.45], items % 2)).astype(int),
        }
    )


class Clock:
    def __init__(self, now=START):
        self.now = now

    def __call__(self):
        return self.now


def on(location, work, clock=None, **options):
    async def run():
        store = open_store(location, *[clock] * bool(clock), **options)
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(run())


async def user_of(store, key, length):
    user = await store.read_user(key, {"click": length} if length else {})
    return user.profile, user.histories.get("click", [])


@contextmanager
def service_on(clock, settings):
    """uvicorn in a thread, so that it can share the test's clock."""
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(create_app(settings, clock), port=port, log_level="warning", ws="none"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        eventually(lambda: server.started)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
            client.engine = server.lifespan.state["engine"]
            yield client
    finally:
        server.should_exit = True
        thread.join()


class Shop:
    """Twenty items, of which the odd ones are clicked more. It sends events and asks for no rankings."""

    def __init__(self, folder, store=None, config=CONFIG):
        self.folder, self.clock, self.random = folder, Clock(), np.random.default_rng(0)
        self.settings = Settings(models=folder / "models_store", store=store or str(folder / "store.sqlite"))
        self.configure(config)

    def configure(self, text):
        self.config = write_files(self.folder, text)

    def on_store(self, work, **options):
        return on(self.settings.store, work, self.clock, **options)

    def hour(self, requests=300, rates=(0.05, 0.45), impressions=True, **options):
        """Traffic in the first 50 minutes of the next hour."""
        start, events = self.clock.now // HOUR * HOUR, []
        for k in range(requests):
            at, user = start + 1 + k * 3_000_000 // requests, f"u{self.random.integers(30)}"
            shown = self.random.choice(20, 10, replace=False)
            clicked = shown[self.random.random(10) < np.take(rates, shown % 2)]
            for kind, items, delay in (("impression", shown[: 10 * impressions], 0), ("click", clicked, 5000)):
                if len(items):
                    events.append(
                        ValidEvent(JournalEntry("event", at + delay, user, f"r{at}", kind, list(map(str, items))))
                    )
        self.on_store(lambda store: write_events(store, events), **options)
        self.clock.now = start + HOUR
        return events

    def empty_store(self):
        if self.settings.store.startswith("redis"):
            with redis.from_url(self.settings.store) as client:
                client.flushall()
        else:
            for ending in ("", "-wal", "-shm"):
                Path(self.settings.store + ending).unlink(missing_ok=True)

    def train(self, **options):
        return train(self.config, self.settings, clock=self.clock, **options)

    def retrain(self, **options):
        return retrain(self.config, self.settings, clock=self.clock, **options)

    def outcomes(self):
        return [report["outcome"] for report in self.retrain()]
