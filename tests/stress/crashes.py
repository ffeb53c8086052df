"""A backend that sends events until each is acknowledged, while the service and the trainer are killed."""

import itertools
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import httpx
import polars as pl
import psutil

from rankd.registry.versions import ModelRegistry
from tests.loops import CONFIG
from tests.processes import environment, eventually, free_port, rankd


class Crashing:
    """All that it stores is in `folder`, but for a Redis store."""

    def __init__(self, folder, store):
        (folder / "rankd.toml").write_text(CONFIG.replace('"5m"', '"1s"') + "[retrain]\nkeep_versions = 500")
        self._folder, self._store, self._port = folder, store, free_port()
        self._random, self._stop, self.acknowledged = random.Random(0), threading.Event(), []
        self._commands = {
            "service": ["serve", "--port", self._port, "--workers", 2],
            "trainer": ["retrain", "--every", "2s"],
        }
        self._running, self.refused = {}, 0
        self._sender = threading.Thread(target=self._send)

    def __enter__(self):
        for name in self._commands:
            self._start(name)
        self._sender.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._sender.join()
        for name in self._commands:
            self._kill(name)

    def _start(self, name):
        command = [sys.executable, "-m", "rankd", *map(str, self._commands[name])]
        options = {"env": environment(store=self._store) | {"OMP_NUM_THREADS": "1"}, "cwd": self._folder}
        self._running[name] = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)

    def _kill(self, name):
        family = [self._running[name], *self._running[name].children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._running[name].wait()
        eventually(lambda: not any(map(is_alive, family)))

    def _send(self):
        choose = random.Random(1)
        with httpx.Client(base_url=f"http://127.0.0.1:{self._port}", trust_env=False) as http:
            for number in itertools.count():
                events = []
                for k in range(5):
                    about = {"user_id": f"u{choose.randrange(30)}", "request_id": f"{number}-{k}"}
                    shown = choose.sample(range(20), 4)
                    events += [
                        about | {"type": "impression", "item_ids": shown},
                        about | {"type": "click", "item_id": shown[0]},
                    ]
                while not self._stop.wait(0.02):
                    with suppress(httpx.TransportError):
                        if http.post("/v1/events", json={"events": events}).is_success:
                            self.acknowledged += [(event["type"], event["request_id"]) for event in events]
                            break
                        self.refused += 1
                else:
                    return

    def wait_for_events(self):
        before = len(self.acknowledged)
        eventually(lambda: len(self.acknowledged) > before, 90)

    def wait_for_a_period(self):
        note = self._folder / "models_store/main/training.json"
        before = note.exists() and note.stat().st_mtime_ns
        eventually(lambda: note.exists() and note.stat().st_mtime_ns != before, 120)

    def crash(self, victim):
        """At a random moment when the victim is at work."""
        self.wait_for_a_period() if victim == "trainer" else self.wait_for_events()
        time.sleep(self._random.uniform(0, 2 if victim == "trainer" else 0.5))
        if victim == "worker":
            workers = [
                p for p in self._running["service"].children() if is_alive(p) and "spawn_main" in " ".join(p.cmdline())
            ]
            return self._random.choice(workers).kill()
        self._kill(victim)
        self._start(victim)

    def audit(self):
        """After the end: acknowledged events that are lost, events that are there twice, and broken and all bundles."""
        rankd("retrain", cwd=self._folder, store=self._store)
        journal = pl.read_parquet(sorted((self._folder / ".rankd/journal").glob("2*.parquet")))
        found = Counter(journal.filter(kind="event").select("type", "request").iter_rows())
        bundles = list(ModelRegistry(self._folder / "models_store").summaries("main"))
        lost, broken = sum(event not in found for event in self.acknowledged), sum(bool(b["broken"]) for b in bundles)
        return lost, found.total() - len(found), broken, len(bundles)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
