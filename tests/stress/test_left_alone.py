"""Everything that can happen to a project, in any order: events are learned once, deletions hold, and the gate holds.

Each request shows one item that no other request shows. The embedding table counts the rows that it has learned for
each id, so the last checkpoint itself says how often each request was learned. `make stress` runs more and longer
cases.
"""

import os
import shutil
import threading
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from rankd.bundles.bundle import Bundle
from rankd.clock import DAY, HOUR, MINUTE
from rankd.features.ids import feature_id
from rankd.registry.versions import ModelRegistry
from rankd.store.online_counters import OnlineCounters
from rankd.store.redis.backend import RedisBackend
from rankd.store.sqlite.backend import SqliteBackend
from rankd_training.jobs.fill_store import load_project, restore_project
from rankd_training.jobs.retrain import retrain
from rankd_training.jobs.train import GateRefusal
from rankd_training.online import loop
from rankd_training.online.checkpoint import Checkpoint
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.project import Project
from tests.loops import FILES, START, Shop, export, service_on
from tests.sites import write_files

CASES, STEPS = map(int, os.environ.get("LEFT_ALONE_SIZE", "2x20").split("x"))
CONFIG = FILES.replace("[data]", '[data]\nitems = "items.csv"\nusers = "users.csv"')
CONFIG = CONFIG.replace('item_id = "category"', 'item_id = "category"\ncolour = "category"') + 'history = "none"\n'
IN_FILES = {
    "items": {str(k): {"colour": "red"} for k in range(4)},
    "users": {f"u{k}": {"town": "Ely"} for k in range(4)},
}

records = st.sampled_from([(kind, id) for kind, ids in IN_FILES.items() for id in (*ids, "new")])
features = st.fixed_dictionaries({}, optional=dict.fromkeys(["colour", "town"], st.sampled_from(["blue", "green"])))
crashes = st.none() | st.integers(1, 40)


class Crash(BaseException):
    pass


@contextmanager
def crashing(step):
    """The command stops dead at this one of its writes, to a file or to the store."""
    left, thread = step, threading.current_thread()

    def counted(write):
        def wrapper(*arguments, **options):
            nonlocal left
            if left is not None and threading.current_thread() is thread and (left := left - 1) <= 0:
                raise Crash
            return write(*arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        patch.setattr(os, "fsync", counted(os.fsync))
        for backend in (RedisBackend, SqliteBackend):
            for name in ("swap", "add_history_entries", "commit_counts", "trim"):
                patch.setattr(backend, name, counted(getattr(backend, name)))
        yield


class LeftAlone(RuleBasedStateMachine):
    def __init__(self, folder, store):
        super().__init__()
        self.shop = shop = Shop(folder, store, CONFIG)
        self.models, self.stack = ModelRegistry(shop.settings.models), ExitStack()
        self.write_files()
        shop.train()
        self.service_ahead, self.refitted = 0, False
        self.http = self.stack.enter_context(service_on(lambda: shop.clock() + self.service_ahead, shop.settings))
        self.records = {(kind, id): dict(values) for kind, ids in IN_FILES.items() for id, values in ids.items()}
        self.deleted, self.rolled_back, self.batches = set(), set(), []
        self.requests = {}  # each request's own item, with its user and its time
        self.excused = set()  # those that may be unlearned: their user was deleted, or their period undone

    def write_files(self, shuffled=False):
        tables = {
            kind: pl.DataFrame([{f"{kind[:-1]}_id": id, **values} for id, values in ids.items()]).write_csv()
            for kind, ids in IN_FILES.items()
        }
        events = export(600).with_columns(pl.col("clicked").shuffle(0) if shuffled else "clicked")
        write_files(self.shop.folder, CONFIG, events=events.write_csv(), **tables)

    def project(self):
        return Project(self.shop.config, self.shop.settings, clock=self.shop.clock)

    def send(self, method, path, body=None):
        self.shop.clock.now += 1000
        reply = self.http.request(method, f"/v1/{path}", json=body).raise_for_status()
        self.shop.clock.now += 1000
        return reply

    @rule(
        user=st.sampled_from(list(IN_FILES["users"])),
        count=st.sampled_from([1, 12]),
        ahead=st.sampled_from([0, 0, DAY]),
    )
    def events(self, user, count, ahead):
        events = []
        for _ in range(count):
            own, odd = f"own{len(self.requests)}", 1 + len(self.requests) % 10 * 2
            self.requests[own] = user, None if ahead else self.shop.clock() + 1000
            about = {"user_id": user, "request_id": own}
            events += [about | {"type": "impression", "item_ids": [own, odd, odd - 1, (odd + 2) % 20]}]
            events += [about | {"type": "click", "item_id": odd}]
        self.service_ahead = ahead
        assert self.send("POST", "events", {"events": events}).json()["stored"] == len(events)
        self.service_ahead = 0
        self.batches.append(events)
        if ("users", user) in self.deleted:
            self.deleted.remove(("users", user))
            self.records["users", user] = {}

    @precondition(lambda self: self.batches)
    @rule(which=st.integers(0, 99))
    def retry(self, which):
        assert self.send("POST", "events", {"events": self.batches[which % len(self.batches)]}).json()["stored"] == 0

    @rule(record=records, values=features, patch=st.booleans(), ahead=st.sampled_from([0, 0, DAY]))
    def write(self, record, values, patch, ahead):
        if values or not patch:
            self.service_ahead, (kind, id) = ahead, record
            reply = self.send("PATCH" if patch else "PUT", kind, {kind: [{"id": id, "features": values}]})
            assert reply.json()["stored"] == 1
            self.service_ahead, self.records[record] = 0, (self.records.get(record, {}) if patch else {}) | values
            self.deleted.discard(record)

    @rule(record=records)
    def delete(self, record):
        self.send("DELETE", "/".join(record))
        self.records.pop(record, None)
        self.deleted.add(record)
        self.excused |= {own for own, (user, _) in self.requests.items() if ("users", user) == record}

    @rule(wait=st.sampled_from([10 * MINUTE, HOUR, 40 * DAY]))
    def time_passes(self, wait):
        self.shop.clock.now += wait

    @rule(crash=crashes)
    def load(self, crash):
        self.write_files()  # the same rows, in files that are newer than every write
        with crashing(crash):
            load_project(self.project())

    @rule(crash=crashes)
    def train(self, crash):
        before, self.refitted = self.models.versions("main"), True
        try:
            with crashing(crash):
                self.shop.train()
        except GateRefusal as refusal:  # rightly, once the journal that followed the files has expired
            assert "rows end at" in str(refusal) and self.expired_before() > START
            assert self.models.versions("main") == before

    def expired_before(self):
        """No refit can learn what came before this moment."""
        return JournalFiles(self.shop.folder / ".rankd/journal").state.start

    @rule()
    def train_on_a_broken_export(self):
        self.write_files(shuffled=True)
        before = self.models.versions("main")
        with pytest.raises(GateRefusal):
            self.shop.train()
        assert self.models.versions("main") == before
        self.write_files()

    @rule(crash=crashes, ahead=st.sampled_from([0, 0, 365 * DAY]))
    def retrain(self, crash=None, ahead=0):
        self.shop.clock.now += 6 * MINUTE
        with crashing(crash):
            reports = retrain(self.shop.config, self.shop.settings, clock=lambda: self.shop.clock() + ahead)
            assert {report["outcome"] for report in reports} <= {"published", "caught_up", "empty"}, reports

    @rule()
    def retrain_that_diverges(self):
        self.retrain()
        self.events("u0", 1, 0)
        self.shop.clock.now += 6 * MINUTE
        before, learn = self.models.versions("main"), loop.learn_period

        def diverge(trainer, *arguments, **options):
            learn(trainer, *arguments, **options)
            trainer.table.weights.fill_(np.nan)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loop, "learn_period", diverge)
            assert set(self.shop.outcomes()) <= {"rejected", "empty"}
        assert self.models.versions("main") == before
        self.excused |= {own for own, count in self.times_learned().items() if not count}

    @precondition(lambda self: len(set(self.models.preferred("main")) - self.rolled_back) > 1)
    @rule(unpin=st.booleans())
    def rollback(self, unpin):
        self.refitted = True  # it is, if the good version's checkpoint is no longer kept
        good, versions = self.models.roll_back("main"), self.models.versions("main")
        self.rolled_back |= set(versions[versions.index(good) + 1 :])
        known = Bundle(self.models.path("main", good)).vocabulary.ids
        until = max(end for _, end in self.models.withdrawn("main").values())
        self.excused |= {
            own
            for own, (_, at) in self.requests.items()
            if (at or 0) < until and feature_id("item_id", own) not in known
        }
        if unpin:
            self.models.unpin("main")

    @rule(crash=crashes, noticed=st.booleans())
    def restore_an_emptied_store(self, crash, noticed):
        for _ in range(2):  # an event that was dated ahead waits for its label from the first drain on
            self.retrain()
        now, version = self.shop.clock(), self.models.live("main")
        before = self.contents(now)
        self.shop.empty_store()
        self.batches.clear()
        if noticed:
            self.retrain()
        with crashing(crash):
            restore_project(self.project())
        restore_project(self.project())
        after = self.contents(now)
        assert (after[0], self.models.live("main")) == (before[0], version)
        # Online, a counter that has met a wrong clock starts its decaying counts again, and the files' does not.
        if all(at for _, at in self.requests.values()):
            assert after[1] == pytest.approx(before[1], abs=1e-4)

    def contents(self, now):
        """The users' histories, and the live model's scores."""
        self.shop.on_store(lambda store: OnlineCounters(store).catch_up())
        with service_on(self.shop.clock, self.shop.settings) as http:
            histories = [http.get(f"/v1/users/{user}").json().get("history") for user in IN_FILES["users"]]
            reply = http.post("/v1/rank", json={"candidates": list(range(20)), "timestamp": now}).json()
        assert reply["degraded"] == []
        return histories, {item["id"]: item["score"] for item in reply["items"]}

    def times_learned(self):
        trainer = Checkpoint(self.shop.folder / ".rankd", self.shop.config, "main").load()[0].trainer
        counts = dict(zip(trainer.table.vocabulary.ids.tolist(), trainer.table.counts[:, 0].tolist(), strict=True))
        return {own: counts.get(feature_id("item_id", own), 0) for own in self.requests}

    @invariant()
    def records_are_as_last_written_and_deletions_hold(self):
        for record, values in self.records.items():
            assert self.http.get(f"/v1/{'/'.join(record)}").json().get("features") == values, record
        for record in self.deleted:
            assert self.http.get(f"/v1/{'/'.join(record)}").status_code == 404, record

    @invariant()
    def the_live_version_is_a_good_one(self):
        bundle = self.models.open_live("main")
        assert bundle.version not in self.rolled_back
        assert bundle.manifest.file_fit.quality > 0.7

    def teardown(self):
        with self.stack:
            self.shop.clock.now += HOUR
            for _ in range(2):
                self.retrain()
            expected = dict(self.requests)
            self.shop.clock.now += HOUR
            self.events("u0", 1, 0)  # the gate's rows are learned with the next period
            self.retrain()
        left_out = list(self.models.withdrawn("main").values())
        if self.refitted and (expired := self.expired_before()) > START:
            left_out.append((START, expired))
        for own, count in self.times_learned().items():
            at = expected.get(own, (None, None))[1]
            excused = own in self.excused or any(at is None or start <= at < end for start, end in left_out)
            assert count == 1 or (count == 0 and excused), own
        shutil.rmtree(self.shop.folder)


def test_a_project_can_be_left_alone(new_store, tmp_path_factory):
    size = settings(max_examples=CASES, stateful_step_count=STEPS, phases=[Phase.generate])
    run_state_machine_as_test(lambda: LeftAlone(tmp_path_factory.mktemp("project"), new_store()), settings=size)


def test_one_case_with_every_step(new_store, tmp_path):
    """A few drawn cases may lack some steps."""
    state = LeftAlone(tmp_path, new_store())
    for step in (
        lambda: state.events("u1", 12, 0),
        lambda: state.write(("items", "1"), {"colour": "blue"}, True, DAY),
        lambda: state.delete(("users", "u2")),
        lambda: state.retrain(crash=25),
        lambda: state.retry(0),
        lambda: state.load(crash=None),
        lambda: state.retrain(ahead=365 * DAY),
        lambda: state.restore_an_emptied_store(crash=30, noticed=True),
        lambda: state.events("u3", 12, DAY),
        lambda: state.time_passes(40 * DAY),
        lambda: state.events("u1", 12, 0),
        state.retrain_that_diverges,
        lambda: state.rollback(unpin=True),
        state.train_on_a_broken_export,
        lambda: state.events("u0", 12, 0),
        lambda: state.train(crash=None),
    ):
        step()
        state.records_are_as_last_written_and_deletions_hold()
        state.the_live_version_is_a_good_one()
    state.teardown()
