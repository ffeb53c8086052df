"""Whatever would replace a live version passes the gate, and a rollback holds."""

import shutil

import numpy as np
import polars as pl
import pytest

from rankd import Ranker
from rankd.bundles.manifest import read_manifest
from rankd.clock import DAY, HOUR
from rankd.features.ids import feature_id
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.registry.versions import ModelRegistry
from rankd.store.journal import JournalEntry
from rankd.store.records import RecordWrite
from rankd_training.jobs.fill_store import restore_project
from rankd_training.jobs.train import GateRefusal, train
from rankd_training.online.file_fit import fit_files
from rankd_training.online.project import Project
from tests.loops import CONFIG, FILES, START, Shop, export


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"), config=FILES)
    export().write_csv(shop.folder / "events.csv")
    assert shop.train()["loaded"]["clicks"] == export()["clicked"].sum()
    return shop


@pytest.fixture
def shop(trained, tmp_path):
    shop = Shop(shutil.copytree(trained.folder, tmp_path / "shop"), config=FILES)
    shop.models = ModelRegistry(shop.settings.models)
    return shop


def live(shop):
    return read_manifest(shop.models.path("main", shop.models.live("main")))


def lead_of_odd_items(shop):
    """About 0.4 for a model that has learned the shop's readers."""
    with Ranker(shop.settings.models, shop.settings.store) as ranker:
        found = ranker.rank(list(range(20)), timestamp=shop.clock()).items
    return sum(item.score * (1 if item.id % 2 else -1) for item in found) / 10


def stored(shop):
    paths = [*shop.settings.models.glob("main/2*/*"), *shop.folder.glob(".rankd/models/main/*.npz")]
    return {path: path.read_bytes() for path in paths}


CLICKED, ITEM = pl.col("clicked"), pl.col("item_id")
BROKEN = {
    "shuffled labels": lambda rows: rows.with_columns(CLICKED.shuffle(0)),
    "inverted labels": lambda rows: rows.with_columns(clicked=1 - CLICKED),
    "most clicks lost": lambda rows: rows.with_columns(CLICKED * (pl.int_range(pl.len()) % 7 == 0)),
    "shuffled items": lambda rows: rows.with_columns(ITEM.shuffle(0)),
    "items off by one": lambda rows: rows.with_columns((ITEM + 1) % 20),
}


@pytest.mark.parametrize("damage", BROKEN)
@pytest.mark.parametrize("later", [0, DAY])
def test_a_broken_export_is_refused_and_changes_nothing(shop, damage, later):
    BROKEN[damage](export(end=START + later, seed=later)).write_csv(shop.folder / "events.csv")
    before, shop.clock.now = stored(shop), START + later
    with pytest.raises(GateRefusal, match="--force"):
        shop.train()
    assert stored(shop) == before


@pytest.mark.parametrize(
    ("rows", "reason"), [(export()[-1500:], "1,500 rows"), (export(end=START - DAY), "rows end at")]
)
def test_a_cut_or_an_old_export_is_refused_unless_forced(shop, rows, reason):
    rows.write_csv(shop.folder / "events.csv")
    with pytest.raises(GateRefusal, match=reason):
        shop.train()
    assert shop.train(force=True)["version"] == shop.models.live("main")


@pytest.mark.parametrize("later", [0, HOUR, DAY])
def test_the_same_or_a_newer_export_is_published(shop, later):
    pl.concat([export(), export(later // 60_000 + 1, START + later, 1)[10:]]).write_csv(shop.folder / "events.csv")
    shop.clock.now = START + later
    result = shop.train()
    assert (result["version"], result["forced"], result["loaded"]) == (shop.models.live("main"), False, None)


def test_a_refit_in_the_loop_on_a_broken_export_is_not_published_unseen(shop):
    before = shop.models.live("main")
    BROKEN["shuffled labels"](export()).write_csv(shop.folder / "events.csv")
    shop.configure(FILES.replace("dim = 4", "dim = 6"))
    shop.hour(10)
    assert shop.outcomes() == ["rejected", "rejected"]
    assert shop.models.live("main") == before


def test_train_on_old_files_catches_up_and_publishes_once(shop):
    for _ in range(4):
        shop.hour()
    shop.retrain()
    versions, before = shop.models.versions("main"), live(shop)
    result = shop.train()
    assert "the live model's" in result["gate"]
    assert (live(shop).learned_until, live(shop).learned_rows) == (before.learned_until, before.learned_rows)
    assert shop.outcomes() == ["empty"]
    assert shop.models.versions("main") == [*versions, result["version"]]


@pytest.mark.parametrize("waiting", [0, 3])
@pytest.mark.parametrize("stray_row", [0, 1])
def test_old_files_are_refused_when_the_journal_that_followed_them_is_gone(shop, waiting, stray_row):
    for _ in range(3):
        shop.hour(30)
    shop.retrain()
    shutil.rmtree(shop.folder / ".rankd/journal")
    shop.hour(waiting)
    pl.concat([export(), export(1, START + 365 * DAY)[:stray_row]]).write_csv(shop.folder / "events.csv")
    with pytest.raises(GateRefusal, match="rows end at"):
        shop.train()


def test_train_is_judged_against_a_version_that_was_published_during_its_fit(shop, monkeypatch):
    def fit_while_the_loop_goes_on(*arguments, **options):
        fitted = fit_files(*arguments, **options)
        for _ in range(3):
            shop.hour(30)
        shop.retrain()
        shutil.rmtree(shop.folder / ".rankd/journal")
        return fitted

    monkeypatch.setattr("rankd_training.jobs.train.fit_files", fit_while_the_loop_goes_on)
    with pytest.raises(GateRefusal, match="rows end at"):
        shop.train()


def test_a_doubted_refit_is_cleared_by_many_quiet_periods(shop):
    for _ in range(3):
        shop.hour(30)
    shop.retrain()
    for lost in ("journal", "models"):
        shutil.rmtree(shop.folder / ".rankd" / lost)
    assert shop.outcomes() == ["rejected"]
    for _ in range(8):
        shop.hour(16)
    assert ((outcomes := shop.outcomes())[0], outcomes[-1]) == ("rejected", "published")


def test_a_model_that_was_published_elsewhere_does_not_go_live_through_its_checkpoint(shop):
    BROKEN["shuffled labels"](export()).write_csv(shop.folder / "events.csv")
    train(shop.config, shop.settings.model_copy(update={"models": shop.folder / "stray"}), clock=lambda: START + 1)
    shop.hour(10)
    assert shop.outcomes() == ["published"]
    assert lead_of_odd_items(shop) > 0.25


def test_a_store_that_is_emptied_before_the_first_retrain_can_be_restored(shop):
    history = shop.on_store(lambda store: store.backend.read_history("u7"))
    (shop.folder / "events.csv").unlink()
    shop.empty_store()
    restore_project(Project(shop.config, shop.settings, clock=shop.clock))
    assert shop.on_store(lambda store: store.backend.read_history("u7")) == history != []


def test_a_long_backlog_does_not_prune_the_version_that_was_live(shop):
    before = shop.models.live("main")
    shop.configure(FILES + "[retrain]\nkeep_versions = 1")
    for _ in range(3):
        shop.hour(30)
    assert shop.outcomes() == ["published"] * 3
    assert shop.models.versions("main")[0] == before


def test_coin_flips_measure_one_half(tmp_path):
    """Each reader comes back to the same items, so that their history would give away a gate row's click."""
    shop, random = (
        Shop(tmp_path, config=CONFIG.replace("[models.main]", '[models.main]\ntype = "duet"')),
        np.random.default_rng(0),
    )
    for hour in range(4):
        events = []
        for k in range(600):
            at, user = START + hour * HOUR + 1 + k * 5000, f"u{hour}-{k % 150}"
            shown = [f"{hour}-{item}" for item in (k % 150 * 2 + np.arange(10)) % 300]
            clicked = [item for item in shown if random.random() < 0.5]
            events += [ValidEvent(JournalEntry("event", at, user, f"r{at}", "impression", shown))]
            events += [ValidEvent(JournalEntry("event", at + 1000, user, f"r{at}", "click", clicked))] * bool(clicked)
        shop.on_store(lambda store, events=events: write_events(store, events))
    shop.clock.now += 4 * HOUR
    shop.retrain()
    aucs = [row["auc"] for row in ModelRegistry(shop.settings.models).summaries("main")]
    assert len(aucs) > 1 and np.mean(aucs) == pytest.approx(0.5, abs=0.03)


def test_a_version_is_measured_on_the_latest_rows_of_its_period(tmp_path):
    """Only the last tenth of the hour is coin flips, so rows from anywhere else in it would measure about 1."""
    shop, random, events = Shop(tmp_path), np.random.default_rng(0), []
    for k in range(1000):
        at, shown = START + 1 + k * 3000, list(map(str, range(10)))
        clicked = [item for item in shown if (int(item) % 2 if k < 900 else random.random() < 0.5)]
        events += [ValidEvent(JournalEntry("event", at, f"u{k}", f"r{k}", "impression", shown))]
        events += [ValidEvent(JournalEntry("event", at + 1000, f"u{k}", f"r{k}", "click", clicked))] * bool(clicked)
    shop.on_store(lambda store: write_events(store, events))
    shop.clock.now += HOUR
    shop.retrain()
    (version,) = ModelRegistry(shop.settings.models).summaries("main")
    assert version["auc"] == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("checkpoint_kept", [True, False])
def test_after_a_rollback_learning_goes_on_from_the_good_version(shop, checkpoint_kept):
    shop.hour()
    shop.retrain()
    good = live(shop)
    for _ in range(2):  # a fault in the backend reports the wrong items as clicked
        shop.hour(900, rates=(0.45, 0.05))
    assert shop.outcomes() == ["published"] * 2
    for _ in range(2):
        pinned = shop.models.roll_back("main")
    if not checkpoint_kept:
        (shop.folder / f".rankd/models/main/{pinned}.npz").unlink()
    shop.retrain()
    shop.models.unpin("main")
    assert live(shop).learned_until == good.learned_until
    shop.hour()
    assert shop.outcomes() == ["published"]
    assert live(shop).learned_rows == good.learned_rows + 2700


def test_a_forced_model_can_be_rolled_back_and_pinning_it_undoes_that(shop):
    BROKEN["shuffled labels"](export()).write_csv(shop.folder / "events.csv")
    shop.hour(30)
    bad = shop.train(force=True)["version"]
    good = shop.models.roll_back("main")
    shop.models.pin("main", bad)
    shop.models.unpin("main")
    assert shop.models.live("main") == bad
    assert shop.models.roll_back("main") == good
    assert [report["rows"] for report in shop.retrain()] == [300]  # the files were at fault, not that hour
    shop.models.unpin("main")
    assert shop.models.live("main") not in (good, bad)
    assert lead_of_odd_items(shop) > 0.25


def test_a_deleted_users_embedding_leaves_the_checkpoints_and_later_bundles(shop):
    def holders(user):
        files = [*shop.folder.glob(".rankd/models/main/*.npz")]
        tables = [np.load(shop.models.path("main", shop.models.live("main")) / "vocabulary.npy")]
        for path in files:
            with np.load(path) as file:
                tables.append(file["table/ids"])
        return {feature_id("user_id", user) in table for table in tables}

    shop.hour()
    assert holders("u7") == {True}
    shop.on_store(lambda store: store.write("user", [RecordWrite("u7", {}, shop.clock(), "delete")]))
    shop.clock.now += 1
    assert shop.outcomes() == ["published"]
    assert (holders("u7"), holders("u8")) == ({False}, {True})
    shop.train()  # the files still have the user's rows
    assert holders("u7") == {False}


def test_train_can_leave_a_new_store_empty(tmp_path):
    shop = Shop(tmp_path, config=FILES)
    export(200).write_csv(tmp_path / "events.csv")
    assert shop.train(load=False)["loaded"] is None
    assert shop.on_store(lambda store: store.backend.read_history("u7")) == []
