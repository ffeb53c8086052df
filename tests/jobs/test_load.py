"""A load merges: it undoes no write or deletion, and counts each event once."""

import pytest

from rankd.clock import DAY
from rankd.errors import RankdError
from rankd.store.records import MAX_RECORD_BYTES
from rankd_training.jobs.load import load
from tests.released.projects import unpack
from tests.stores import ITEMS, USERS, Project, contents, day, drained, empty, expire, export


@pytest.fixture
def project(tmp_path, new_store):
    return Project(tmp_path, new_store())


def test_the_same_files_copied_into_place_undo_nothing(project):
    project.load()
    project.write("delete", "user", "u")
    project.write("delete", "item", "c")
    project.write("patch", "item", "a", section="patched", price=3)
    project.write("put", "item", "b", section="put")
    before = project.contents()
    assert project.load(items=ITEMS, users=USERS, events=export(range(5)))["superseded"] == 4
    assert project.contents() == before
    assert (project.features("user", "u"), project.history("u")) == (None, [])


def test_only_new_and_changed_values_are_written(project):
    project.load()
    project.write("patch", "item", "a", section="patched", price=3)
    project.write("patch", "item", "b", title="patched")
    project.load(items="item_id,section,title,size\na,news,A2,big\nb,sport,B2,\nc,,C,\n")
    assert project.features("item", "a") == {"section": "patched", "title": "A2", "price": 3, "size": "big"}
    assert project.features("item", "b") == {"section": "sport", "title": "B2"}
    assert project.features("item", "c") == {"title": "C"}
    project.load(items="item_id,section\nc,art\n")
    assert project.features("item", "c") == {"section": "art", "title": "C"}


def test_a_changed_value_never_replaces_a_newer_write(project):
    project.load()
    project.copy(items=(changed := ITEMS.replace("news", "changed")))
    project.write("patch", "item", "a", section="patched")
    project.load()
    project.load(items=changed)
    assert project.features("item", "a")["section"] == "patched"


@pytest.mark.parametrize("loss", ["30 days", "emptied"])
def test_a_deletion_outlasts_its_tombstone_and_the_store(project, loss):
    project.load()
    project.write("delete", "user", "u")
    project.write("delete", "item", "c")
    if loss == "emptied":
        project.drain()
        project.drain()
        project.empty()
    else:
        for space in ("user", "item"):
            expire(project.settings.store, space)
    project.clock.now += 31 * DAY
    project.load(items=ITEMS, users=USERS)
    assert project.send("click", "u", "a", day(19)).deleted == 1
    assert project.write("put", "user", "u", day(19), name="Ursula") == 0
    assert [project.features("user", "u"), project.features("item", "c"), project.history("u")] == [None, None, []]
    assert project.features("user", "v") == {"name": "Victor"}


def test_only_a_later_write_or_row_brings_back_a_deleted_user(project):
    project.load()
    for user in "uv":
        project.write("delete", "user", user)
    project.write("patch", "user", "v", age=3)
    project.load(users=f"user_id,name,updated_at\nu,Ursula,{day(19)}\nv,Victor,2999-01-01\n")
    assert [project.features("user", user) for user in "uv"] == [None, {"age": 3}]
    project.load(users=f"user_id,name,updated_at\nu,Una,{project.clock()}\n")
    assert (project.features("user", "u"), project.history("u")) == ({"name": "Una"}, [])


def test_a_load_only_reads_the_trainers_folder(project):
    project.drain()
    (draft := project.folder / ".rankd/journal/.writing-1.parquet").touch()
    project.load()
    assert draft.exists()


@pytest.mark.parametrize(
    ("steps", "days"),
    [
        ([("live", range(8, 12)), ("load", range(10))], 12),
        ([("load", range(5)), ("load", range(10))], 10),
        ([("load", range(6)), ("load", range(3, 9)), ("load", range(6, 12)), ("load", range(3, 9))], 12),
        ([("load", range(3)), ("live", range(8, 12)), ("load", range(10)), ("load", range(15))], 15),
        ([("load", range(4, 6)), ("live", range(6, 8)), ("expire", "loaded"), *[("load", range(10))] * 2], 10),
        ([("load", range(5)), ("expire", "loaded"), ("expire", "count"), ("load", range(5))], 5),
        ([("load", range(2)), ("load", range(4, 6)), ("expire", "loaded"), ("load", range(6))], 6),
    ],
    ids=["overlap", "longer", "sliding", "between", "after 90 days", "after 90 idle days", "into a hole"],
)
def test_each_event_is_in_counters_and_histories_once(project, steps, days):
    for action, value in steps:
        if action == "live":
            project.live(value)
        elif action == "load":
            project.load(events=export(value))
        else:
            expire(project.settings.store, value)
    assert (project.counts("a"), project.counts("b")) == ((days, days), (days, 0))
    assert project.history("u", "click") == ["a"] * days
    assert project.days_shown("u")[-6:] == list(range(days))[-6:]  # A load leaves out the impressions of long ago.
    before = project.contents()
    project.drain()
    project.empty()
    project.restore()
    if ("expire", "count") not in steps:  # the journal's files follow the project's clock, which has not moved
        assert project.contents() == before


def test_stray_events_do_not_keep_an_export_out(project):
    project.load(events=export(range(2)))
    for at in (day(-5), day(3) + 60_000, day(19)):
        project.send("click", "tester", "a", at)
    project.load(events=export(range(10)))
    assert (project.counts("a"), project.history("u", "click")) == ((10, 13), ["a"] * 10)


def test_a_corrected_export_takes_the_place_of_the_wrong_one(project):
    project.load(events=export(range(5)).replace("v,b,0", "v,b,1"))
    project.load(events=export(range(5)))
    assert project.counts("b") == (5, 0)


def test_a_load_that_was_killed_halfway_can_be_repeated(project, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    project.load(events=export(range(3)))
    project.live(range(10, 12))
    with monkeypatch.context() as patch:
        patch.setattr("rankd.store.backfill.counter_ledger.BATCH", 2)
        patch.setattr("rankd_training.progress.Bars.advance", lambda _, task, count: count == 2 and next(calls)())
        calls = iter([lambda: None, killed])  # after the two users, and after two of the four counters
        with pytest.raises(KeyboardInterrupt):
            project.load(events=export(range(2, 11)))
    totals = sorted(value[6] for (kind, _), value in project.contents().items() if kind == "count")
    assert totals == [5, 5, 12, 12]
    project.load()
    assert [value[6] for (kind, _), value in project.contents().items() if kind == "count"] == [12] * 4


def test_a_record_over_the_limit_is_refused_with_its_line(project):
    with pytest.raises(RankdError, match=r"items\.csv, line 3: the record takes 256,0\d\d bytes"):
        project.load(items=ITEMS.replace(",B", "," + "x" * MAX_RECORD_BYTES))
    assert project.contents() == {}


def test_a_store_of_the_last_release_is_filled_and_a_load_changes_none_of_it(tmp_path, new_store):
    shop, _ = unpack(tmp_path, new_store())
    assert shop.on_store(lambda store: store.is_filled())
    before = shop.on_store(contents)
    for path in shop.folder.glob("*.csv"):
        path.touch()
    for _ in range(2):
        load(shop.config, shop.settings.store, clock=shop.clock)
        after = shop.on_store(contents)
        for key in [key for key in after if key[0] == "history"]:  # That release kept no impressions.
            after[key] = [entry for entry in after[key] if entry.type != "impression"]
        assert {key: value for key, value in after.items() if value} == before


def test_deletions_of_the_last_release_outlast_its_store(tmp_path, new_store):
    shop, _ = unpack(tmp_path, new_store())
    shop.on_store(lambda store: drained(store, Project.files.fget(shop), shop.config))
    empty(shop.settings.store)
    load(shop.config, shop.settings.store, clock=shop.clock)
    found = shop.on_store(contents)
    assert [key in found for key in [("user", "u3"), ("history", "u3"), ("item", "a59")]] == [False] * 3
    assert ("user", "u4") in found


def test_writes_and_events_do_not_make_a_store_filled(project):
    project.write("put", "item", "a", section="news")
    project.live(range(1))
    assert not project.step(lambda store: store.is_filled())
    project.load()
    assert project.step(lambda store: store.is_filled())
