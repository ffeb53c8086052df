"""The store and the journal's files give the same histories, counters and features."""

import sqlite3
from contextlib import closing

import msgspec
import numpy as np
import polars as pl
import pytest
import redis
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rankd.clock import DAY, HOUR, MINUTE
from rankd.features import counters
from rankd.features.ids import feature_id
from rankd.features.schema import MAX_HISTORY, MAX_IMPRESSION_AGE, MAX_IMPRESSIONS, Field, Schema
from rankd.features.user_counters import entries_read
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.store.journal import RANKINGS, STREAMS, JournalEntry, encode_lines
from rankd.store.online_counters import OnlineCounters, field_counters
from rankd.store.records import RecordWrite
from rankd_training.online.journal.compaction import RollingSnapshot, compact, expire, read_changes
from rankd_training.online.journal.drain import drain
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import PeriodSpan
from rankd_training.online.journal.reader import JournalReader
from rankd_training.samples.dataset import build_samples
from tests.loops import START, Clock, Shop, on, user_of

SECTION = Field(name="section", side="item", type="category")
SCHEMA = Schema(
    fields=(Field(name="item_id", side="item", type="category"), SECTION),
    history_length=3,
    history_fields=("item_id",),
    history_events=("click", "buy"),
    counters=3,
    counter_fields=("section", "label:buy"),
    user_counters=("impression", "click", "buy"),
)

step = st.tuples(
    st.sampled_from(
        [*["click", "buy", "impression"] * 2, "long list", "identify", "put", "delete item", "delete user", "drain"]
    ),
    st.sampled_from("uv"),
    st.sampled_from(["a", "ab", "é"]),
    st.sampled_from([1, 20 * MINUTE, 2 * HOUR, DAY]),  # the wait before it
    st.sampled_from([None, 0, 3 * HOUR]),  # how late it is
    st.sampled_from([None, "r1", "r2"]),
)


# The compared user's history is deleted, in the files and in the store, and then begins again.
DELETED = [
    (kind, "u", item, 1, None, None)
    for kind, item in [("click", "a"), ("drain", "a"), ("buy", "a"), ("delete user", "a"), ("click", "ab")]
]


@settings(max_examples=40)
@example(DELETED, False)
@example(DELETED, True)
@example([("long list", "u", item, DAY, late, None) for item, late in [("a", 0), ("ab", 0), ("é", 2 * DAY)]], True)
@given(st.lists(step, min_size=4, max_size=14), st.booleans())
def test_online_and_batch_drivers_are_equal(new_store, tmp_path_factory, steps, expired):
    files, clock = JournalFiles(tmp_path_factory.mktemp("journal")), Clock()

    async def work(store):
        await drain(store, files, SCHEMA.counter_fields)
        for k, (kind, user, item, wait, late, request) in enumerate(steps):
            clock.now += wait
            entry = JournalEntry(
                "event", clock.now, user, request, kind, [item], None if late is None else clock.now - late
            )
            if kind == "drain":
                await drain(store, files, [])
            elif kind == "put":
                await store.write("item", [RecordWrite(item, {"section": k % 2}, clock.now)])
            elif kind.startswith("delete"):
                await store.write(kind[7:], [RecordWrite(item if "item" in kind else user, {}, clock.now, "delete")])
            elif kind == "long list":  # Two of them overflow a history of impressions.
                shown = [item, *(f"{item}{k}" for k in range(MAX_IMPRESSIONS * 2 // 3))]
                await write_events(store, [ValidEvent(msgspec.structs.replace(entry, type="impression", items=shown))])
            elif kind == "identify":
                await write_events(store, [ValidEvent(msgspec.structs.replace(entry, user="u", items=[], data="v"))])
            else:
                await write_events(store, [ValidEvent(entry)])
            await OnlineCounters(store).catch_up()
        clock.now += 1
        (record,) = await store.items(["a"])
        history = list((await store.read_user("u", dict.fromkeys(SCHEMA.history_events, 3))).histories.values())
        user = await store.read_user("u", dict.fromkeys(SCHEMA.user_counters, MAX_HISTORY), timed=True)
        ids = np.append(
            counters.item_counters(["a"]), [field_counters(name, ["a"], [record]) for name in SCHEMA.counter_fields]
        )
        states = await OnlineCounters(store).read(ids)
        await store.backend.append(RANKINGS, encode_lines([JournalEntry("ranking", clock.now, "u", "probe")]))
        await write_events(store, [ValidEvent(JournalEntry("event", clock.now, "u", "probe", "impression", ["a"]))])
        clock.now += 1
        await drain(store, files, [])
        return record, history, user, counters.as_of(states, clock.now - 1)

    record, history, user, counts = on(new_store(), work, clock)
    if expired:
        expire(files, clock.now - 2 * HOUR, clock.now)
    span = PeriodSpan(clock.now - 1, clock.now - 1, clock.now, 0)
    source, _ = JournalReader(JournalFiles(files.folder)).read_period(span)
    samples = build_samples(source, SCHEMA, 0)
    recent = [sequence.recent(np.arange(len(samples)), 3) for sequence in samples.sequences.values()]
    assert [samples.item_ids.gather(items[mask]).to_list() for items, _, mask in recent] == history
    for event, entries in samples.user_events.items():
        items, times, mask = entries.recent(np.arange(len(samples)), entries_read(event))
        oldest = clock.now - MAX_IMPRESSION_AGE if event == "impression" else 0  # No model reads an older one.
        batch = zip(samples.item_ids.gather(items[mask]), times[mask].tolist(), strict=True)
        online = zip(user.histories[event], user.times[event], strict=True)
        assert [entry for entry in batch if entry[1] >= oldest] == [entry for entry in online if entry[1] >= oldest]
    assert samples.of(SECTION).parsed[samples.of(SECTION).codes[:], 0] == feature_id("section", record.get("section"))
    np.testing.assert_allclose(samples.counters[:, 0], counts, rtol=1e-5, atol=1e-9)


def test_counts_halve_with_each_half_life():
    times, clicked = np.array([0, 0, HOUR, HOUR]), np.array([False, True, False, False])
    _, states = counters.sum_by_id(np.ones(4, np.uint64), counters.event_states(times, clicked))
    found = counters.as_of(states, 2 * HOUR)[:, 0]
    assert found[:2].tolist() == [60, 120]
    assert found[counters.SHOWN][[1, 4]] == pytest.approx([1 / 4 + 2 / 2, 3])
    assert found[counters.CLICKED][[0, 1, 4]] == pytest.approx([2**-12, 1 / 4, 1])


def in_files(shop):
    return pl.concat(map(pl.read_parquet, sorted((shop.folder / ".rankd/journal").glob("*.parquet"))))


def test_the_store_gives_up_only_what_is_on_disk(tmp_path, new_store, monkeypatch):
    shop = Shop(tmp_path, new_store())
    shop.hour(50)
    waiting = shop.on_store(lambda store: store.read(STREAMS, None, 10**6)).lines

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(pl.DataFrame, "write_parquet", full)
        with pytest.raises(OSError, match="No space"):
            shop.retrain()
    shop.retrain()
    assert len(in_files(shop).filter(kind="event")) == waiting.count(b"\n") > 50
    assert shop.on_store(lambda store: store.read(STREAMS, None, 10**6)).lines == b""


def test_a_deleted_user_leaves_every_file(tmp_path, new_store):
    shop = Shop(tmp_path, new_store())
    theirs = [
        JournalEntry("event", START + 1, "cookie", "secret", "click", ["1"]),
        JournalEntry("event", START + 1, "u7", "secret", "buy", ["1"]),
        JournalEntry("event", START + 2, "u7", None, "identify", data="cookie"),
        JournalEntry("event", START + 3, None, "secret", "click", ["2"]),
    ]
    ranking = JournalEntry(
        "ranking", START, None, "secret", data='{"model": null, "version": null, "user": {"mail": "ada@x"}}'
    )
    shop.on_store(lambda store: store.backend.append(RANKINGS, encode_lines([ranking])))
    shop.on_store(lambda store: write_events(store, list(map(ValidEvent, theirs))))
    shop.on_store(lambda store: store.write("user", [RecordWrite("u7", {"name": "Ada"}, START)]))
    for _ in range(4):
        shop.hour(60)
    shop.retrain()
    words = '"u7"', "cookie", "secret", "Ada", "ada@x"
    assert all(word in in_files(shop).write_ndjson() for word in words)
    shop.on_store(lambda store: store.write("user", [RecordWrite("u7", {}, shop.clock(), "delete")]))
    shop.clock.now += 1
    shop.retrain()
    text = in_files(shop).write_ndjson() + (tmp_path / ".rankd/journal/state.json").read_text()
    assert [word for word in (*words, '"u8"') if word in text] == ['"u8"']
    assert [shop.on_store(lambda store, u=user: store.backend.read_history(u)) for user in ("cookie", "u7")] == [[], []]


def test_a_delete_that_fell_into_a_gap_is_purged_too(tmp_path, monkeypatch):
    monkeypatch.setattr("rankd_training.online.journal.drain._BATCH_BYTES", 1)
    shop = Shop(tmp_path)
    shop.on_store(lambda store: store.write("user", [RecordWrite("gone", {"name": "Ada"}, START)]))
    shop.hour(30)
    shop.retrain()
    assert "Ada" in in_files(shop).write_ndjson()
    shop.on_store(lambda store: store.write("user", [RecordWrite("gone", {}, shop.clock(), "delete")]))
    for _ in range(3):
        shop.hour(journal_mb=0.1)
    for _ in range(2):
        shop.retrain()
        shop.clock.now += MINUTE
    assert JournalFiles(tmp_path / ".rankd/journal").state.gaps
    assert "Ada" not in in_files(shop).write_ndjson()


def test_old_files_fold_into_one_snapshot(tmp_path):
    shop = Shop(tmp_path)
    shop.configure((tmp_path / "rankd.toml").read_text() + '[retrain]\nkeep_journal = "1d"')
    sizes = []
    for _ in range(5):
        shop.hour(30)
        shop.retrain()
        shop.clock.now += DAY
        sizes.append(len(list((tmp_path / ".rankd/journal").iterdir())))
    assert sizes[-1] == sizes[-2] <= 7


def test_an_idle_history_is_forgotten_by_both_drivers(tmp_path, new_store, monkeypatch):
    for module in ("rankd.store.sqlite.backend", "rankd_training.online.journal.compaction"):
        monkeypatch.setattr(f"{module}.HISTORY_TTL", -DAY)
    shop = Shop(tmp_path, location := new_store())
    for user in ("idle", "other"):
        shop.on_store(
            lambda store, u=user: write_events(store, [ValidEvent(JournalEntry("event", START, u, u, "click", ["a"]))])
        )
    if location.startswith("redis"):
        with redis.from_url(location) as client:
            assert 179 * DAY < client.pttl(client.keys("*:click:idle")[0]) <= 180 * DAY
    else:
        assert shop.on_store(lambda store: user_of(store, "idle", 5)) == ({}, [])
    shop.on_store(lambda store: drain(store, JournalFiles(tmp_path / "journal"), []))
    snapshot = RollingSnapshot(files := JournalFiles(tmp_path / "journal"))
    snapshot.move_to(START + HOUR)
    snapshot.save()
    assert pl.read_parquet(files.snapshot(START + HOUR))["kind"].to_list() == ["counts"]


def test_a_visitor_who_never_clicks_is_forgotten_after_eight_days(tmp_path, new_store):
    shop = Shop(tmp_path, location := new_store())
    for user, type in ("visitor", "impression"), ("reader", "click"), ("reader", "impression"):
        event = ValidEvent(JournalEntry("event", START, user, "r", type, ["a"]))
        shop.on_store(lambda store, event=event: write_events(store, [event]))
    if location.startswith("redis"):
        with redis.from_url(location) as client:
            lives = [sorted(map(client.pttl, client.keys(f"*:{user}"))) for user in ("visitor", "reader")]
        assert np.round(np.concatenate(lives) / DAY).tolist() == [8, 8, 8, 180, 180]
    else:
        with closing(sqlite3.connect(location)) as database:
            expires = dict(database.execute("SELECT id, expires FROM records WHERE space = 'click'"))
        assert round((expires["reader"] - expires["visitor"]) / DAY) == 180 - 8
    shop.on_store(lambda store: drain(store, JournalFiles(tmp_path / "journal"), []))
    kept = compact(read_changes(JournalFiles(tmp_path / "journal"), 0, START + DAY), {}, START + 8 * DAY)
    assert kept.filter(kind="history").select("user", "type").rows() == [("reader", None)]
