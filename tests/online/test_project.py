"""The working directory makes no difference, a state knows its store, and a store has one trainer."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rankd.binding import WrongStore, store_name
from rankd.clock import HOUR, system_clock
from rankd.errors import RankdError
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.registry.versions import ModelRegistry
from rankd.settings import read_settings
from rankd.store import lease
from rankd.store.journal import JournalEntry
from rankd.store.lease import LeaseHeld
from rankd_training.jobs.fill_store import load_project, restore_project
from rankd_training.jobs.retrain import keep_retraining, retrain
from rankd_training.online.project import Project
from rankd_training.progress import Progress
from tests.loops import CONFIG, FILES, Shop, export, on
from tests.processes import environment, eventually, free_port, rankd, running
from tests.sites import write_files


def rows(reports):
    return [(report["outcome"], report["rows"]) for report in reports]


def test_locations_start_from_the_configs_folder_and_the_environment_wins(tmp_path, monkeypatch):
    (config := tmp_path / "rankd.toml").write_text('[storage]\nstore = "data/live.sqlite"\nmodels = "s3://bucket/m"')
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    found = read_settings(Path("../rankd.toml"))
    assert (found.store, found.models) == (str(tmp_path / "data/live.sqlite"), Path("s3://bucket/m"))
    assert found.state == tmp_path / ".rankd"
    monkeypatch.setenv("RANKD_STORE", "redis://cache")
    monkeypatch.setenv("RANKD_MODELS", "own")
    assert (read_settings(config).store, read_settings(config).models) == ("redis://cache", tmp_path / "own")
    config.write_text('[storage]\nstoer = "x"')
    with pytest.raises(RankdError, match='did you mean "store"'):
        read_settings(config)


def test_commands_act_on_the_project_from_another_folder_or_fail(tmp_path):
    text = CONFIG.replace("[data]", '[storage]\nstore = "live.sqlite"\n[data]\nitems = "items.csv"')
    shop, config = Shop(tmp_path, str(tmp_path / "live.sqlite"), text), ("--config", "../rankd.toml")
    write_files(tmp_path, text, items="item_id,colour\n1,red\n")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for _ in range(2):
        shop.hour(50)
    rankd("load", *config, cwd=elsewhere)
    assert rows(json.loads(rankd("retrain", "--json", *config, cwd=elsewhere).stdout)) == [("published", 500)] * 2
    assert shop.on_store(lambda store: store.items(["1"])) == [{"colour": "red"}]
    for command in ("split --off", "prune", "unpin", "rollback"):
        assert "holds no model" in rankd("models", *command.split(), cwd=elsewhere, check=False).stderr
    rankd("models", "split", "--off", *config, cwd=elsewhere)
    rankd("models", "rollback", *config, cwd=elsewhere)
    first, _ = ModelRegistry(shop.settings.models).versions("main")
    command = [sys.executable, "-m", "rankd", "serve", "--port", port := free_port(), *config]
    with running(command, port, cwd=elsewhere, env=environment()):
        reply = subprocess.check_output(["curl", "-s", f"127.0.0.1:{port}/v1/rank", "-d", '{"candidates": [1]}'])
    assert json.loads(reply)["version"] == first
    assert list(elsewhere.iterdir()) == []


def test_another_store_is_refused_with_both_names_and_every_event_is_learned(tmp_path, new_store):
    shop = Shop(tmp_path, new_store())
    shop.hour(50)
    shop.retrain()
    shop.hour(50)
    stray = shop.settings.model_copy(update={"store": str(tmp_path / ".rankd/store.sqlite")})
    project = Project(shop.config, stray, clock=shop.clock)
    for command in (
        lambda: retrain(shop.config, stray, clock=shop.clock),
        lambda: load_project(project),
        lambda: restore_project(project),
    ):
        with pytest.raises(WrongStore, match=f"{shop.settings.store}.*{stray.store}"):
            command()
    assert not Path(stray.store).exists()
    assert rows(shop.retrain()) == [("published", 500)]


def test_a_further_store_can_be_loaded_and_restore_moves_the_project_to_it(tmp_path, new_store):
    shop = Shop(tmp_path)
    shop.hour(50)
    shop.retrain()
    further = new_store()
    load_project(Project(shop.config, shop.settings.model_copy(update={"store": further})))
    assert shop.outcomes() == ["empty"]
    shop.hour(50)  # it still waits in the first store
    shop.settings.store = further
    with pytest.raises(WrongStore):
        shop.retrain()
    restore_project(Project(shop.config, shop.settings, clock=shop.clock))
    assert rows(shop.retrain()) == [("published", 500)]
    assert "Restored 0 items" in rankd("restore", cwd=tmp_path, store=further).stdout


def test_a_trainer_left_running_on_the_former_store_does_not_move_the_project_back(tmp_path, new_store):
    shop = Shop(tmp_path)
    shop.hour(50)
    shop.retrain()
    running = Project(shop.config, shop.settings.model_copy(), clock=shop.clock)
    with running.leased():
        shop.settings.store = new_store()
        restore_project(Project(shop.config, shop.settings, clock=shop.clock))
        with pytest.raises(WrongStore), running.journal():
            pass
    shop.hour(50)
    assert rows(shop.retrain())[-1] == ("published", 500)


def test_a_scheduled_trainer_stops_once_the_project_has_moved_to_another_store(tmp_path, new_store, monkeypatch):
    shop = Shop(tmp_path)
    shop.retrain()
    moved = Project(shop.config, shop.settings.model_copy(update={"store": new_store()}))
    monkeypatch.setattr("rankd_training.jobs.retrain._wait_for_next_run", lambda *_: restore_project(moved))
    monkeypatch.setattr("rankd_training.jobs.retrain._wait_to_retry", lambda _, error: pytest.fail(f"retried {error}"))
    with pytest.raises(WrongStore):
        list(keep_retraining(shop.config, shop.settings, HOUR, None, Progress(quiet=True)))


def test_a_copy_of_the_state_is_a_second_trainer(tmp_path, new_store):
    first = Shop(tmp_path / "first", location := new_store())
    first.retrain()
    with pytest.raises(LeaseHeld):
        Shop(shutil.copytree(first.folder, tmp_path / "copy"), location).retrain()


def test_a_redis_database_has_one_name_however_its_url_selects_it():
    same = "redis://cache", "redis://cache/", "redis://cache/0", "redis://cache?db=0", "redis://cache/3?db=0"
    assert set(map(store_name, same)) == {"redis://cache"}
    assert store_name("redis://cache?db=10") == store_name("redis://cache/10") == "redis://cache/10"
    assert store_name("unix:///run/a.sock?db=0") == store_name("unix:///run/a.sock") == "unix:///run/a.sock"
    assert store_name("unix://:secret@/run/a.sock?db=1") == "unix:///run/a.sock?db=1"


def test_a_password_is_neither_stored_nor_shown(tmp_path, redis_url):
    shop = Shop(tmp_path, redis_url.replace("//", "//default:hunter2@"))
    shop.empty_store()
    shop.retrain()
    shown = rankd("status", cwd=tmp_path, store=shop.settings.store, check=False).stdout
    assert redis_url in shown and "hunter2" not in shown + (tmp_path / ".rankd/store.json").read_text()


def test_the_default_store_can_be_left_until_it_has_had_an_event(tmp_path):
    shop = Shop(tmp_path, str(tmp_path / ".rankd/store.sqlite"))
    load_project(Project(shop.config, shop.settings))
    shop.settings.store = str(tmp_path / "real.sqlite")
    shop.hour(50)
    assert rows(shop.retrain()) == [("published", 500)]
    (other := Shop(tmp_path / "other", str(tmp_path / "other/.rankd/store.sqlite"))).retrain()
    other.hour(5)
    other.settings.store = shop.settings.store
    with pytest.raises(WrongStore):
        other.retrain()


def test_a_trainer_that_runs_each_hour_keeps_its_store_between_runs(tmp_path, new_store, monkeypatch):
    first = Shop(tmp_path / "first", location := new_store())
    second = Shop(tmp_path / "second", location)
    second.clock, second.settings.models = first.clock, first.settings.models
    first.hour(50)
    first.retrain()
    first.hour(50)
    with pytest.raises(LeaseHeld, match=str(first.folder)):
        second.retrain()
    assert rows(first.retrain()) == [("published", 500)]
    first.hour(50)
    assert sum(report["rows"] for report in second.retrain(take_over=True)) == 500
    with pytest.raises(LeaseHeld, match=str(second.folder)):
        first.retrain()
    monkeypatch.setattr(lease, "system_clock", lambda: system_clock() + 3 * HOUR)
    assert first.outcomes() == ["empty"]


def test_a_running_trainer_refuses_a_second_which_takes_over_once_it_is_dead(tmp_path, new_store, monkeypatch):
    first = Shop(tmp_path / "first", location := new_store())
    second = Shop(tmp_path / "second", location)
    command = [sys.executable, "-m", "rankd", "retrain", "--every", "1d"]

    def start():
        trainer = subprocess.Popen(command, cwd=first.folder, env=environment(store=location), stdout=subprocess.PIPE)
        assert b"empty" in trainer.stdout.readline()
        return trainer

    with start() as trainer:
        trainer.send_signal(signal.SIGTERM)
        assert (trainer.wait(), on(location, lease.read_lease)) == (0, None)
    with start() as trainer:
        try:
            second.hour(50)
            with pytest.raises(LeaseHeld, match=f"process {trainer.pid}"):
                second.retrain(take_over=True)
        finally:
            trainer.kill()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
    assert rows(second.retrain()) == [("published", 500)]


def test_a_trainer_that_was_replaced_while_frozen_takes_nothing_more(tmp_path, new_store, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 1000)
    frozen = Shop(tmp_path / "frozen", location := new_store())
    other, project = Shop(tmp_path / "other", location), Project(frozen.config, frozen.settings)
    with project.leased(), project.journal() as files:
        other.retrain()
        other.hour(50)
        with pytest.raises(LeaseHeld, match="taken over"):
            project.drain(files)
    assert rows(other.retrain()) == [("published", 500)]


def test_the_lease_is_renewed_in_the_background_even_after_the_store_is_emptied(tmp_path, redis_url, monkeypatch):
    """It uses Redis, which is emptied in one step. Removing SQLite's three files would race with the renewals."""

    def renewed_at():
        found = on(shop.settings.store, lease.read_lease)
        return found.renewed_at if found else 0

    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    shop = Shop(tmp_path, redis_url)
    shop.empty_store()
    with Project(shop.config, shop.settings).leased():
        first = renewed_at()
        eventually(lambda: renewed_at() > first)
        shop.empty_store()
        eventually(renewed_at)
    assert on(shop.settings.store, lease.read_lease) is None


def test_status_says_what_is_in_use_and_what_is_wrong(tmp_path, new_store):
    def status(*problems):
        done = rankd("status", "--json", cwd=tmp_path, store=shop.settings.store, check=False)
        found = json.loads(done.stdout)
        assert (done.returncode, len(found["problems"])) == (int(bool(problems)), len(problems)), found
        assert all(words in problem for words, problem in zip(problems, found["problems"], strict=True))
        return found

    shop = Shop(tmp_path, new_store())
    shop.clock.now = system_clock() // HOUR * HOUR - 9 * HOUR
    shop.hour(50)
    status("holds no model", "hours for a trainer")
    (report,) = shop.retrain()
    found = status()
    assert found["storage"] == {
        "store": shop.settings.store,
        "models": str(tmp_path / "models_store"),
        "state": str(tmp_path / ".rankd"),
    }
    assert (found["models"][0]["live"], found["models"][0]["learned_until"]) == (report["version"], report["end"])
    shop.hour(rates=(0, 0))
    shop.retrain()
    shop.empty_store()
    shop.on_store(lambda store: store.changes(None))
    status("click rate is 0.0000", "`rankd restore`")
    assert "Problem: " in rankd("status", cwd=tmp_path, store=shop.settings.store, check=False).stdout


def test_status_names_a_store_that_was_never_loaded_and_types_that_nothing_reads(tmp_path):
    shop = Shop(tmp_path, config=FILES)
    shop.clock.now = system_clock()
    export(200, shop.clock.now).write_csv(tmp_path / "events.csv")
    shop.train(load=False)
    typo = ValidEvent(JournalEntry("event", shop.clock.now, "u1", "r1", "clicked", ["1"]))
    shop.on_store(lambda store: write_events(store, [typo]))
    done = rankd("status", "--json", cwd=tmp_path, store=shop.settings.store, check=False)
    assert done.returncode == 1
    assert "`rankd load`" in done.stdout
    assert '"clicked": 1' in done.stdout


def test_only_the_owner_can_read_what_the_trainer_keeps(tmp_path):
    shop = Shop(tmp_path)
    shop.hour(50)
    shop.retrain()
    kept = [*tmp_path.glob(".rankd/journal/*.parquet"), *tmp_path.glob(".rankd/models/main/*.npz")]
    assert {path.suffix for path in kept} == {".parquet", ".npz"}
    for path in kept:
        folders = [folder for folder in path.parents if folder.is_relative_to(tmp_path / ".rankd")]
        assert any(not guard.stat().st_mode & 0o077 for guard in (path, *folders)), path


def test_status_in_the_wrong_folder_fails_and_creates_nothing(tmp_path):
    done = rankd("status", cwd=tmp_path, check=False)
    assert (done.returncode, "does not exist" in done.stdout, list(tmp_path.iterdir())) == (1, True, [])
