"""A project with files to load, whose store a test can write to, empty and compare."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import redis

from rankd.clock import DAY, HOUR
from rankd.features import counters
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.store.aliases import decode_aliases
from rankd.store.deletions import is_deletion_mark
from rankd.store.journal import JournalEntry
from rankd.store.online_counters import OnlineCounters
from rankd.store.records import RecordWrite
from rankd_training.jobs.load import load
from rankd_training.jobs.restore import restore
from rankd_training.online.journal.drain import drain
from rankd_training.online.journal.files import JournalFiles
from rankd_training.progress import Progress
from tests.loops import START, Shop

CONFIG = """
[data]
events = "events.csv"
items = "items.csv"
users = "users.csv"
label = "clicked"

[features.user]
user_id = "category"

[features.item]
item_id = "category"
section = "category"

[counters]
fields = ["section"]
"""
ITEMS = "item_id,section,title\na,news,A\nb,sport,B\nc,sport,C\n"
USERS = "user_id,name\nu,Ursula\nv,Victor\n"


def day(k):
    """The time of the event of that day. Day 20 is the present."""
    return START + (k - 20) * DAY + HOUR + 345


def export(days):
    """Each day, user u clicks item a, and user v is shown item b."""
    rows = "".join(f"{day(k) // 1000},u,a,1\n{day(k) // 1000},v,b,0\n" for k in days)
    return f"timestamp,user_id,item_id,clicked\n{rows}"


def empty(location):
    if location.startswith("redis"):
        with redis.from_url(location) as client:
            client.flushall()
    else:
        for suffix in ("", "-wal", "-shm"):
            Path(location + suffix).unlink(missing_ok=True)


def expire(location, space):
    """Remove the values of a space that have a limited life, as their time would."""
    if location.startswith("redis"):
        with redis.from_url(location) as client:
            for key in (key for key in client.keys(f"rankd:*:{space}:*") if client.pttl(key) > 0):
                client.delete(key)
    else:
        with closing(sqlite3.connect(location)) as database, database:
            database.execute("DELETE FROM records WHERE space = ? AND expires IS NOT NULL", [space])


async def contents(store):
    """Every record with its times, history, link and counter."""
    found, backend, source = {}, store.backend, OnlineCounters(store)
    await source.catch_up()
    for kind in ("user", "item"):
        for key in [key async for keys in backend.keys(kind) for key in keys if not is_deletion_mark(key)]:
            if record := await store.record(kind, key):
                found[kind, key] = record.features, {name: record.written_at(name) for name in record.features}
    for user in [key async for keys in backend.keys("click") for key in keys]:
        found["history", user] = sorted(await backend.read_history(user))
    for user in [key async for keys in backend.keys("alias") for key in keys]:
        if aliases := decode_aliases((await backend.read("alias", [user]))[0]):
            found["alias", user] = aliases
    for id in [key async for keys in backend.keys("count") for key in keys]:
        (state,) = await source.read(np.array([int(id)], np.uint64))
        found["count", id] = (state.round(6) + 0).tolist()
    return found


async def drained(store, files, config):
    await drain(store, files, config.counted())


class Project(Shop):
    """Its clock moves on by a second before each step."""

    def __init__(self, folder, store=None, days=range(5)):
        super().__init__(folder, store, CONFIG)
        self.options = {}
        self.copy(items=ITEMS, users=USERS, events=export(days))

    @property
    def files(self):
        return JournalFiles(self.folder / ".rankd/journal")

    def step(self, work):
        self.clock.now += 1000
        return self.on_store(work, **self.options)

    def copy(self, **texts):
        """Put files in place, which dates them now."""
        self.clock.now += 1000
        for name, text in texts.items():
            (path := self.folder / f"{name}.csv").write_text(text)
            os.utime(path, ns=(self.clock() * 10**6,) * 2)

    def load(self, **texts):
        self.copy(**texts)
        return load(self.config, self.settings.store, clock=self.clock, **self.options)

    def write(self, mode, kind, key, at=None, **features):
        return self.step(lambda store: store.write(kind, [RecordWrite(key, features, at or self.clock(), mode)]))

    def send(self, type, user, item=None, timestamp=None, request=None, alias=None):
        def work(store):
            items = [item] if item else []
            return write_events(
                store, [ValidEvent(JournalEntry("event", self.clock(), user, request, type, items, timestamp, alias))]
            )

        return self.step(work)

    def live(self, days):
        """The events of `export`, as a backend sends them: with request ids, and times in milliseconds."""
        for k in days:
            self.send("impression", "u", "a", day(k), f"r{k}")
            self.send("click", "u", "a", day(k) + 40_000, f"r{k}")
            self.send("impression", "v", "b", day(k), f"s{k}")

    def drain(self):
        self.step(lambda store: drained(store, self.files, self.config))

    def empty(self):
        empty(self.settings.store)

    def restore(self):
        self.drain()
        counts = self.step(lambda store: restore(store, self.files, self.config, Progress(quiet=True)))
        self.drain()
        return counts

    def features(self, kind, key):
        record = self.step(lambda store: store.record(kind, key))
        return record and record.features

    def history(self, user, type=None):
        entries = sorted(self.step(lambda store: store.backend.read_history(user)))
        return [entry.item for entry in entries if type in (None, entry.type)]

    def days_shown(self, user):
        """The day of each of the user's impressions."""
        entries = self.step(lambda store: store.backend.read_history(user))
        return sorted(round((entry.timestamp - day(0)) / DAY) for entry in entries if entry.type == "impression")

    def counts(self, item):
        """Its impressions and clicks of all time."""

        async def work(store):
            await OnlineCounters(store).catch_up()
            return await OnlineCounters(store).read(counters.item_counters([item]))

        (state,) = self.step(work)
        return round(state[counters.SHOWN][-1], 6), round(state[counters.CLICKED][-1], 6)

    def contents(self):
        return self.step(contents)
