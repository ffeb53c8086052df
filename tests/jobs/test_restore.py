"""A store that was emptied gets its contents back from the journal's files."""

import polars as pl
import pytest

from rankd.clock import DAY
from rankd.features.ids import feature_id
from rankd.ingest.events import ingest_events
from rankd.ingest.messages import Event
from rankd.store.feature_store import FeatureStore
from rankd_training.jobs.fill_store import restore_project
from rankd_training.jobs.restore import restore
from rankd_training.online.journal.compaction import expire
from rankd_training.online.journal.deletions import deleted_feature_ids
from rankd_training.online.journal.drain import drain
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.project import Project as TrainerProject
from rankd_training.progress import Progress
from tests.loops import CONFIG, START, Shop
from tests.released.projects import unpack
from tests.released.test_328349e import assert_same_answers
from tests.stores import ITEMS, USERS, Project, contents, day, drained, empty, export


@pytest.fixture
def project(tmp_path, new_store):
    """Loaded, written to in every way, and drained."""
    project = Project(tmp_path, new_store())
    project.load()
    project.live(range(5, 8))
    project.write("patch", "item", "a", title="patched")
    project.write("put", "item", "new", day(18), section="art")
    project.write("delete", "item", "c")
    project.write("delete", "user", "v")
    project.send("click", "cookie", "b", day(9))
    project.send("identify", "u", alias="cookie")
    project.drain()
    return project


def everything_in(folder):
    texts = [path.read_text() for path in folder.rglob("*.json")]
    return "".join(texts + [pl.read_parquet(path).write_ndjson() for path in folder.rglob("*.parquet")])


def test_it_gives_the_same_contents_however_often_it_runs(project):
    before = project.contents()
    assert set(project.restore().values()) == {0}
    for _ in range(2):
        project.empty()
        assert not project.step(lambda store: store.is_filled())
        assert project.restore() == {"items": 3, "users": 1, "clicks": 18, "links": 1, "counters": 4}
        assert set(project.restore().values()) == {0}
        assert project.contents() == before
        assert project.step(lambda store: store.is_filled())


def test_older_writes_retries_and_loads_change_nothing_afterwards(project):
    project.send("click", "u", "b", request="last")
    project.drain()
    before = project.contents()
    project.empty()
    project.restore()
    assert project.write("put", "item", "new", day(17), section="older") == 0
    assert project.send("click", "u", "b", request="last").duplicates == 1
    assert project.send("click", "v", "b", day(19)).deleted == 1
    project.load(items=ITEMS, users=USERS, events=export(range(8)))
    assert project.contents() == before


def test_a_retry_counts_once_after_a_restore_whatever_identifies_it(tmp_path, new_store):
    names = '[data]\nevent_type = "action"\nimpression = "view"\nclick = "purchase"'
    shop = Shop(tmp_path, new_store(), CONFIG.replace("[data]", names))
    identities = {"event_id": "e1"}, {"request_id": "r1", "timestamp": START}, {"timestamp": START}
    events = [
        Event(type=type, user_id="u", item_id="a", **identity)
        for type in ("view", "purchase", "share")
        for identity in identities
    ]

    def send():
        return shop.on_store(lambda store: ingest_events(store, events, [])).receipt

    shop.retrain()
    assert send().stored == 9
    shop.clock.now += 1000
    shop.retrain()
    shop.empty_store()
    shop.clock.now += 1000
    restore_project(TrainerProject(shop.config, shop.settings, clock=shop.clock))
    assert send().duplicates == 9


def test_later_writes_win_and_counters_add_up_over_several_losses(project):
    project.empty()
    project.live(range(10, 11))
    project.write("patch", "item", "a", price=1)
    project.write("put", "item", "b", section="second")
    project.drain()
    project.clock.now += 40 * DAY
    project.empty()
    project.live(range(11, 12))
    project.write("delete", "item", "new")
    project.drain()
    project.clock.now += 2 * DAY
    expire(project.files, project.clock(), project.clock())
    project.restore()
    assert project.features("item", "a") == {"section": "news", "title": "patched", "price": 1}
    assert [project.features("item", key) for key in ("b", "c", "new")] == [{"section": "second"}, None, None]
    assert (project.counts("a"), project.history("u", "click").count("a")) == ((10, 10), 10)
    assert project.days_shown("u").count(11) == 1


@pytest.mark.parametrize("emptied_again", [False, True])
def test_a_load_into_the_empty_store_undoes_and_doubles_nothing(project, emptied_again):
    project.empty()
    project.load(items=ITEMS.replace(",B", ",B2"), users=USERS, events=export(range(12)))
    if emptied_again:
        project.drain()
        project.empty()
    project.restore()
    for _ in range(2):
        assert [project.features("item", key)["title"] for key in "ab"] == ["patched", "B2"]
        assert (project.counts("a"), project.history("u", "click").count("a")) == ((12, 12), 12)
        assert project.days_shown("u")[-6:] == list(range(6, 12))
        project.load(items=ITEMS.replace(",B", ",B2"))


def test_what_the_empty_store_took_for_a_deleted_user_is_removed(project):
    project.empty()
    project.send("click", "v", "a", day(6))
    project.write("put", "user", "v", day(6), name="Victor")
    project.send("click", "v", "b")
    project.restore()
    assert (project.features("user", "v"), project.history("v")) == (None, ["b"])


def test_a_user_deleted_in_the_empty_store_stays_deleted_with_their_anonymous_id(project):
    project.empty()
    project.write("delete", "user", "u")
    project.drain()
    text = everything_in(project.folder / ".rankd")
    assert [word for word in ('"u"', "Ursula", "cookie", '"v"', "Victor", "patched") if word in text] == ["patched"]
    project.restore()
    assert [key for key in project.contents() if key[0] not in ("item", "count")] == []


def test_the_embedding_of_an_anonymous_id_goes_with_its_user_although_the_store_lost_the_link(project):
    project.empty()
    project.write("delete", "user", "u")
    project.step(lambda store: drain(store, project.files, project.config.counted(), ["user_id"]))
    assert set(deleted_feature_ids(project.files).tolist()) == {feature_id("user_id", user) for user in ("u", "cookie")}


def test_the_embedding_of_a_user_who_is_deleted_during_a_restore_goes_too(project):
    project.empty()
    project.drain()
    project.write("delete", "user", "u")
    project.step(lambda store: restore(store, project.files, project.config, Progress(quiet=True)))
    assert feature_id("user_id", "u") in deleted_feature_ids(project.files).tolist()


@pytest.mark.parametrize("method", ["restore_records", "add_history_entries", "mark_filled"])
@pytest.mark.parametrize("emptied_again", [False, True])
def test_one_that_was_killed_can_be_repeated(project, monkeypatch, method, emptied_again):
    def killed(*_):
        raise KeyboardInterrupt

    before = project.contents()
    project.empty()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FeatureStore, method, killed)
        project.restore()
    assert not project.step(lambda store: store.is_filled())
    if emptied_again:
        project.drain()
        project.empty()
    project.restore()
    assert project.contents() == before


def test_contents_larger_than_the_streams_come_back_once(project):
    project.options = {"journal_mb": 0.1}
    project.load(items=ITEMS + "".join(f"i{k},news,T\n" for k in range(2500)))
    project.drain()
    before = project.contents()
    assert set(project.restore().values()) == {0}
    for _ in range(2):
        project.empty()
        project.restore()
    assert project.files.state.gaps == 3
    assert project.contents() == before


def test_a_write_through_a_clock_that_was_ahead_does_not_come_back(project):
    for ahead, title in ((DAY, "wrong"), (0, "healed")):
        project.clock.now += ahead
        project.write("put", "item", "b", title=title)
        project.clock.now -= ahead
    project.drain()
    project.empty()
    project.restore()
    assert project.features("item", "b") == {"title": "healed"}


def test_a_project_moves_from_sqlite_to_redis(tmp_path, redis_url):
    project = Project(tmp_path)
    project.load()
    project.write("patch", "user", "u", age=3)
    project.drain()
    before = project.contents()
    empty(redis_url)
    project.settings = project.settings.model_copy(update={"store": redis_url})
    project.restore()
    assert project.contents() == before


def test_the_last_releases_files_give_the_same_scores(tmp_path, new_store):
    shop, expected = unpack(tmp_path, new_store())
    files = JournalFiles(shop.folder / ".rankd/journal")
    shop.on_store(lambda store: drained(store, files, shop.config))
    before = shop.on_store(contents)
    empty(shop.settings.store)
    shop.on_store(lambda store: drained(store, files, shop.config))
    shop.on_store(lambda store: restore(store, files, shop.config, Progress(quiet=True)))
    after = shop.on_store(contents)
    for found in (before, after):  # format 1 kept the time at which a record arrived, and no other
        found |= {key: value[0] for key, value in found.items() if key[0] in ("user", "item")}
    assert after == before
    assert_same_answers(shop, expected | {"records": {}})
