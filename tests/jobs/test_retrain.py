"""The hourly loop, from the journal to published versions."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock

from rankd import Ranker
from rankd.bundles.bundle import Bundle
from rankd.clock import DAY, HOUR, MINUTE
from rankd.errors import RankdError
from rankd.features.ids import feature_id
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.registry.training_status import read_training_status
from rankd.registry.versions import ModelRegistry
from rankd.store.journal import RANKINGS, JournalEntry, encode_lines
from rankd.store.records import RecordWrite
from rankd_training.jobs.retrain import retrain
from rankd_training.online import loop
from rankd_training.online.checkpoint import Checkpoint
from rankd_training.online.project import Project
from tests.loops import CONFIG, START, Shop, service_on
from tests.processes import environment, metric, rankd
from tests.sites import END, write_site


def scores(shop, candidates):
    with Ranker(shop.settings.models, shop.settings.store) as ranker:
        return {item.id: item.score for item in ranker.rank(candidates, timestamp=shop.clock()).items}


def checkpoint(shop):
    return Checkpoint(shop.folder / ".rankd", shop.config, "main").load()


def live(shop):
    store = ModelRegistry(shop.settings.models)
    return Bundle(store.path("main", store.live("main")))


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    for _ in range(3):
        shop.hour()
    assert shop.outcomes() == ["published"] * 3
    return shop


@pytest.fixture
def shop(grown, tmp_path):
    """Three hours after day one."""
    shop = Shop(shutil.copytree(grown.folder, tmp_path / "shop"))
    shop.clock.now, shop.random = grown.clock(), np.random.default_rng(1)
    return shop


def test_day_one_needs_no_logs_and_an_empty_hour_is_no_error(shop, tmp_path):
    found = scores(shop, list(range(20)))
    assert min(found[k] for k in range(1, 20, 2)) > 0.3 > 0.15 > max(found[k] for k in range(0, 20, 2))
    shop.clock.now += 5 * HOUR
    assert shop.outcomes() == Shop(tmp_path).outcomes() == ["empty"]
    shop.hour()
    assert [(report["outcome"], report["rows"]) for report in shop.retrain()] == [("published", 3000)]


def test_each_row_is_learned_once_and_the_gates_only_in_the_next_period(shop):
    def learned():
        trainer = checkpoint(shop)[0].trainer
        ids = np.array([feature_id("item_id", k) for k in range(20)], np.uint64)
        return trainer.table.counts[trainer.table.vocabulary.rows(ids, 0) - trainer.schema.reserved_rows].sum()

    shop.configure(CONFIG + 'history = "none"')
    shop.retrain()
    assert learned() == 9000 - live(shop).manifest.metrics["test"]["all"]["rows"] < 8900


def test_an_hour_without_its_clicks_changes_nothing(shop):
    before = live(shop).version
    shop.hour(rates=(0, 0))
    (report,) = shop.retrain()
    assert (report["outcome"], live(shop).version) == ("set_aside", before)
    assert "click rate is 0.0000" in report["reason"]
    with service_on(shop.clock, shop.settings) as http:
        assert metric(http, 'rankd_training_last_outcome{model="main",outcome="set_aside"}') == 1
        assert metric(http, 'rankd_training_periods_total{model="main",outcome="published"}') == 3
        assert metric(http, 'rankd_training_events_total{model="main",outcome="impression_without') == 12_000
        assert http.get("/v1/models").json()["training"]["main"]["reason"] == report["reason"]
    shop.hour()
    assert shop.outcomes() == ["published"]
    assert scores(shop, [1])[1] == pytest.approx(0.45, abs=0.12)


def test_a_lasting_shift_becomes_the_new_normal(shop):
    for _ in range(6):
        shop.hour(rates=(0.02, 0.1))
    assert (outcomes := shop.outcomes())[:3] == ["set_aside"] * 3
    assert outcomes[-1] == "published"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda trainer: trainer.table.weights.fill_(float("nan")), "NaN"),
        (lambda trainer: trainer.scorer.calibration[0].fill_(-1), "calibration is broken|worse beyond noise"),
        (lambda trainer: trainer.scorer.calibration[1].fill_(4), "calibration is broken"),
    ],
)
def test_a_bad_candidate_keeps_the_old_model_and_leaves_no_trace(shop, monkeypatch, damage, reason):
    before, learn = (live(shop).version, checkpoint(shop)[0].trainer.table.weights), loop.learn_period
    shop.hour()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "learn_period", lambda trainer, *a, **k: (learn(trainer, *a, **k), damage(trainer)))
        (report,) = shop.retrain()
    assert report["outcome"] == "rejected"
    assert any(words in report["reason"] for words in reason.split("|"))
    assert live(shop).version == before[0]
    assert checkpoint(shop)[0].trainer.table.weights.equal(before[1])
    shop.hour()
    assert shop.outcomes() == ["published"]


def test_a_version_that_could_not_be_published_is_published_by_the_next_run(shop, monkeypatch):
    def away(*_):
        raise RankdError("The model registry is away.")

    before = live(shop).manifest.learned_until
    shop.hour()
    with monkeypatch.context() as patch:
        patch.setattr(ModelRegistry, "_add", away)
        assert shop.outcomes() == ["failed"]
    shop.retrain()
    assert live(shop).manifest.learned_until == before + HOUR
    assert not list(shop.settings.models.glob("main/.draft-*"))


def test_too_few_clicks_are_said_and_published(shop):
    shop.hour(20)
    (report,) = shop.retrain()
    assert report["outcome"] == "published"
    assert "too few to tell" in report["reason"]


def test_a_backend_that_sends_only_clicks_gets_drawn_negatives(tmp_path):
    shop = Shop(tmp_path)
    for _ in range(2):
        shop.hour(impressions=False)
    assert shop.outcomes() == ["published"] * 2
    found = scores(shop, list(range(20)))
    assert np.mean([found[k] - found[k - 1] for k in range(1, 20, 2)]) > 0.05
    assert not live(shop).manifest.probabilities


def test_a_feature_added_later_is_learned_from_the_journal(tmp_path):
    shop, text = Shop(tmp_path), CONFIG + "[counters]\nenabled = false"
    shop.configure(text)
    items = [RecordWrite(str(k), {"odd": k % 2, "picture": [k % 2, 1, 0]}, START) for k in range(20)]
    shop.on_store(lambda store: store.write("item", items))
    for _ in range(3):
        shop.hour()
    shop.retrain()
    shop.configure(text.replace('item_id = "category"', 'item_id = "category"\nodd = "category"\npicture = "vector"'))
    *earlier, last = shop.retrain()
    assert [report["outcome"] for report in earlier] == ["caught_up"] * 2
    assert (last["outcome"], "the live model's" in last["reason"]) == ("published", True)
    found = scores(shop, [{"id": f"new{k}", "features": {"odd": k, "picture": [k, 1, 0]}} for k in (0, 1)])
    assert found["new1"] > found["new0"] + 0.15


def test_a_pin_outlasts_new_versions_and_pruning(shop):
    store = ModelRegistry(shop.settings.models)
    store.pin("main", first := store.versions("main")[0])
    shop.configure(CONFIG + "[retrain]\nkeep_versions = 1")
    shop.hour()
    (report,) = shop.retrain()
    assert (store.versions("main"), store.live("main")) == ([first, report["version"]], first)


def test_learning_goes_on_when_the_store_is_emptied_or_overflows(tmp_path, new_store):
    shop = Shop(tmp_path, new_store())
    shop.hour()
    shop.retrain()
    shop.empty_store()
    shop.hour()
    assert [(report["outcome"], report["rows"]) for report in shop.retrain()] == [("published", 3000)]
    for _ in range(3):
        shop.hour(journal_mb=0.1)
    assert 0 < sum(report["rows"] for report in shop.retrain()) < 9000  # what the streams still held
    shop.hour()
    rankings = encode_lines([JournalEntry("ranking", shop.clock(), data="x" * 30_000)])
    for _ in range(3):  # these overflow alone
        shop.on_store(lambda store: store.backend.append(RANKINGS, rankings), journal_mb=0.1)
    small = Project(shop.config, shop.settings.model_copy(update={"journal_mb": 0.1}))
    assert small.is_filling()
    assert [(report["outcome"], report["rows"]) for report in shop.retrain()] == [("published", 3000)]
    assert not small.is_filling()
    assert read_training_status(ModelRegistry(shop.settings.models))["main"].gaps == 2


def test_a_run_on_a_wrong_clock_and_an_unreadable_ranking_do_no_harm(shop):
    kept = set((shop.folder / ".rankd/journal").glob("2*.parquet"))
    retrain(shop.config, shop.settings, clock=lambda: shop.clock() + 365 * DAY)
    data = f'{{"model": null, "version": null, "user": {{"x": -{"9" * 4300}}}}}'
    ranking = JournalEntry("ranking", shop.clock(), None, f"r{shop.clock() + 1}", data=data)
    shop.on_store(lambda store: store.backend.append(RANKINGS, encode_lines([ranking])))
    shop.hour()
    assert [(r["outcome"], r["events"]["impression_joined"]) for r in shop.retrain()] == [("published", 10)]
    assert all(path.exists() for path in kept)
    shop.hour()
    (damaged := max(kept)).write_bytes(damaged.read_bytes()[:100])
    assert f"{damaged} is damaged" in shop.retrain()[0]["reason"]


def test_a_refit_on_next_to_nothing_does_not_replace_the_model(shop):
    shutil.rmtree(shop.folder / ".rankd")
    shop.retrain(take_over=True)
    shop.hour(3)
    assert shop.outcomes() == ["caught_up"]


def test_the_counters_usual_rate_follows_a_first_hour_that_was_far_off(tmp_path):
    shop = Shop(tmp_path)
    for rates in [(0.005, 0.005)] + [(0.05, 0.45)] * 5:
        shop.hour(100, rates)
    shop.retrain()
    assert live(shop).schema.click_rate == pytest.approx(0.25, abs=0.05)


def test_retrain_goes_on_from_train(tmp_path):
    write_site(tmp_path, requests=300)
    shop = Shop(tmp_path, config=(tmp_path / "rankd.toml").read_text().split("[models.din]")[0])
    shop.train()
    trained, place = checkpoint(shop)
    assert END - 24 * HOUR < place.until <= END
    shop.hour(30, rates=(0.2, 0.2))
    (report,) = shop.retrain()
    assert (report["outcome"], checkpoint(shop)[0].trainer.periods) == ("published", trained.trainer.periods + 1)
    known = live(shop).vocabulary.rows(np.array([feature_id("item_id", id) for id in ("a150", 7)], np.uint64), 0)
    assert known.all()


def test_only_one_runs_at_a_time_and_a_damaged_checkpoint_is_named(shop):
    with FileLock(shop.folder / ".rankd/retrain.lock"), pytest.raises(RankdError, match="Another"):
        shop.retrain()
    path = shop.folder / ".rankd/models/main/checkpoint.npz"
    path.write_bytes(path.read_bytes()[:5000])
    failed = rankd("retrain", cwd=shop.folder, store=shop.settings.store, check=False)
    assert (failed.returncode, "checkpoint.npz is damaged" in failed.stderr) == (1, True)


KILLER = """
import os, signal, sys, pathlib
from rankd_training.config import Config
from rankd_training.jobs.retrain import retrain
from rankd_training.online.journal import drain
from rankd.settings import Settings
import torch
torch.set_num_threads(1)
torch.optim.Adam([torch.zeros(1)])
drain.SETTLING, sync = 0, os.fsync
for left in map(int, sys.argv[2:]):
    if os.fork() == 0:
        def fsync(descriptor):
            global left
            if (left := left - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            sync(descriptor)
        os.fsync = fsync
        retrain(Config(pathlib.Path("rankd.toml")), Settings(), clock=lambda: int(sys.argv[1]))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_kill_9_at_any_write_skips_and_repeats_no_hour(tmp_path):
    """Each run is killed at its nth sync, which comes before and after every rename. 0 lets it finish."""
    results = []
    for name, kills in {"quiet": [0], "killed": [*range(1, 26), 0]}.items():
        (tmp_path / name).mkdir()
        shop = Shop(tmp_path / name)
        for _ in range(7):
            shop.hour(40)
        command = [sys.executable, "-c", KILLER, *map(str, [shop.clock(), *kills])]
        codes = subprocess.check_output(command, cwd=shop.folder, env=environment(store=shop.settings.store)).split()
        assert set(codes) <= {b"-9", b"0"} and codes.count(b"-9") >= len(kills) * 2 // 3
        store = ModelRegistry(shop.settings.models)
        manifests = [Bundle(store.path("main", version)).manifest for version in store.versions("main")]
        results.append([(manifest.learned_until, manifest.files["embeddings.npy"]) for manifest in manifests])
    assert results[0] == results[1]
    assert [until for until, _ in results[0]] == [START + k * HOUR - 5 * MINUTE for k in range(1, 8)]


def test_a_late_label_is_learned_when_its_window_closes_and_leaves_the_click_alone(tmp_path):
    """Items 0 to 9 are bought two hours after each click."""
    config = CONFIG + '[labels.purchase]\nwindow = "3h"\nafter = "click"'
    shop, heads = Shop(tmp_path, config=config), []
    for hour in range(7):
        sent = shop.hour()
        clicks = [event.entry for event in sent if event.entry.type == "click"]
        bought = [(e, [item for item in e.items if int(item) < 10]) for e in clicks]
        events = [
            ValidEvent(JournalEntry("event", e.at + 2 * HOUR, e.user, e.request, "purchase", items))
            for e, items in bought
            if items
        ]
        shop.on_store(lambda store, events=events: write_events(store, events))
        shop.clock.now = START + (hour + 1) * HOUR
        reports = shop.retrain()
        with Ranker(shop.settings.models, shop.settings.store) as ranker:
            found = {item.id: item.scores for item in ranker.rank([3, 13, 12], timestamp=shop.clock()).items}
        heads.append([found[k]["purchase"] / found[k]["click"] for k in (3, 13)])
    assert reports[0]["events"]["purchase_joined"] > 100
    assert heads[1][0] == pytest.approx(heads[1][1], abs=0.02)
    assert heads[-1][0] > 0.7 > 0.3 > heads[-1][1]
    assert found[13]["click"] > 0.3 > 0.15 > found[12]["click"]
