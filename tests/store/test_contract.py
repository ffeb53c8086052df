"""One suite for both stores."""

import asyncio
import shutil
import sqlite3

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from rankd.errors import RankdError, StoreUnavailable
from rankd.features.schema import MAX_HISTORY
from rankd.store import open_store
from rankd.store.backend import BackendHealth, CompareAndSwap
from rankd.store.history import history_entry
from rankd.store.journal import FEED_BYTES, ITEMS, STREAMS, decode_lines, stream_of
from rankd.store.records import RecordWrite
from tests.loops import on, user_of
from tests.processes import free_port


def with_store(test):
    def run(new_store):
        on(new_store(), test)

    return run


@with_store
async def test_values_come_back_as_they_were_written(store):
    features = {"id": 10**25 + 1, "zip": "007", "tags": ["a", 2], "标题": "'; DROP TABLE records; --"}
    keys = ["a", "{x}:y z", "用户\n*", "A"]
    await store.write("item", [RecordWrite(key, features | {"key": key}, 1) for key in keys])
    assert await store.items([*keys, "absent"]) == [features | {"key": key} for key in keys] + [{}]
    assert await user_of(store, "a", 5) == ({}, [])


@with_store
async def test_a_bulk_put_is_a_put_whether_its_keys_are_new_repeated_newer_or_deleted(store):
    for kind in ("user", "item"):
        assert await store.load_records(kind, ["same", "older", "newer", "gone"], ['{"a":1}'] * 4, [5] * 4) == 4
        await store.write(kind, [RecordWrite("newer", {"b": 9}, 9), RecordWrite("gone", {}, 9, "delete")])
        keys, features = ["new", "same", "older", "newer", "gone"], ['{"a":1}'] * 2 + ['{"a":2}'] * 3
        assert await store.load_records(kind, keys, features, [5, 5, 7, 7, 7]) == 3
        records = [await store.record(kind, key) for key in keys]
        assert [record and record.features for record in records] == [{"a": 1}, {"a": 1}, {"a": 2}, {"b": 9}, None]
    cursor, _ = await store.changes(None)
    assert await store.load_records("item", ["same"], ['{"a":1}'], [5]) == 1
    assert (await store.changes(cursor))[1] == []  # a repeated load leaves the workers' caches warm
    lines = decode_lines((await store.read(STREAMS, None, 10**6)).lines)
    assert sorted(e.kind for e in lines if "same" in (e.user, *e.items) and e.data == '{"a":1}') == ["item", "user"]


@with_store
async def test_put_replaces_and_patch_changes_named_features(store):
    await store.write("user", [RecordWrite("u", {"a": 1, "b": 1}, 1), RecordWrite("u", {"b": 2}, 2, "patch")])
    assert (await user_of(store, "u", 0))[0] == {"a": 1, "b": 2}
    await store.write("user", [RecordWrite("u", {"c": 3}, 3)])
    assert (await user_of(store, "u", 0))[0] == {"c": 3}
    assert await store.write("user", [RecordWrite("u", {"late": 1}, 2)]) == 0


@with_store
async def test_a_swap_is_done_only_if_the_value_is_still_the_old_one(store):
    stored = {"absent": None, "empty": b"", "same": b"1", "other": b"2"}
    for old in (None, b"1"):
        keys = {f"{name}{old}": value for name, value in stored.items()}
        await store.backend.swap("state", [CompareAndSwap(k, ITEMS, None, v) for k, v in keys.items() if v is not None])
        before = (await store.read([ITEMS], None, 0)).end
        lost = await store.backend.swap(
            "state", [CompareAndSwap(k, ITEMS, old, b"new", f"{k}\n".encode()) for k in keys]
        )
        assert lost == {key: value for key, value in keys.items() if (value or None) != old}
        assert await store.backend.read("state", list(keys)) == [lost.get(key, b"new") for key in keys]
        assert sorted((await store.read([ITEMS], before, 999)).lines.decode().split()) == sorted(keys - lost.keys())


@with_store
async def test_an_expired_value_is_absent(store):
    await store.backend.swap(
        "state",
        [CompareAndSwap("a", ITEMS, None, b"1", ttl_ms=1), CompareAndSwap("b", ITEMS, None, b"1", ttl_ms=10**7)],
    )
    await store.backend.swap("user", [CompareAndSwap("u", stream_of("u"), None, b"1", ttl_ms=1)])
    await asyncio.sleep(0.02)
    assert await store.backend.read("state", ["a", "b"]) == [None, b"1"]
    assert await store.backend.read_user("u", {}, False) == (None, [], [])
    assert [key async for keys in store.backend.keys("state") for key in keys] == ["b"]
    assert await store.backend.swap("state", [CompareAndSwap("a", ITEMS, b"1", b"2")]) == {"a": None}


@with_store
async def test_a_batch_may_be_of_any_size(store):
    keys = list(map(str, range(9000)))
    assert await store.load_records("item", keys, ['{"a":1}'] * 9000, [5] * 9000) == 9000
    assert await store.items(keys) == [{"a": 1}] * 9000
    assert (
        await store.backend.add_history_entries([history_entry("u", key, int(key)) for key in keys], [b"line\n"] * 9000)
        == 9000
    )
    many = [history_entry("v", key, int(key)) for key in keys]
    assert (
        await store.backend.swap(
            "seen", [CompareAndSwap("s", stream_of("v"), None, b"1", user="v", history_entries=many)]
        )
        == {}
    )
    for user in "uv":
        assert (await user_of(store, user, 9000))[1] == keys[: -MAX_HISTORY - 1 : -1]


@with_store
async def test_a_sound_store_reports_no_refusal_and_is_left_as_it_was(store):
    before = await store.read(STREAMS, None, 999)
    assert await store.backend.health() == BackendHealth(None, None)
    assert await store.read(STREAMS, None, 999) == before


writes = st.tuples(st.dictionaries(st.sampled_from("abc"), st.integers(0, 9)), st.sampled_from(["put", "patch"]))


@settings(max_examples=30)
@given(st.lists(writes, min_size=1, max_size=6), st.randoms())
def test_the_order_of_arrival_does_not_matter(new_store, changes, random):
    expected = {}
    for features, mode in changes:
        expected = features if mode == "put" else expected | features
    arrivals = [RecordWrite("i", features, at, mode) for at, (features, mode) in enumerate(changes, 1)]
    random.shuffle(arrivals)

    async def work(store):
        for write in arrivals:
            await store.write("item", [write])
        return await store.items(["i"])

    assert on(new_store(), work) == [expected]


def test_patches_from_many_workers_at_once_all_count(new_store):
    location = new_store()

    async def work(store):
        workers = [open_store(location) for _ in range(4)]
        patches = (workers[k % 4].write("item", [RecordWrite("i", {str(k): k}, 5, "patch")]) for k in range(40))
        assert await asyncio.gather(*patches) == [1] * 40
        await asyncio.gather(*(worker.close() for worker in workers))
        return await store.items(["i"])

    assert on(location, work) == [{str(k): k for k in range(40)}]


@with_store
async def test_a_deleted_user_is_not_brought_back_by_older_writes(store):
    await store.write("user", [RecordWrite("u", {"a": 1}, 10)])
    await store.add_history_entries([history_entry("u", "i", 10)])
    await store.write("user", [RecordWrite("u", {}, 20, "delete")])
    await store.write("user", [RecordWrite("u", {"a": 1}, 10)])
    await store.add_history_entries([history_entry("u", "i", 10)])
    assert await store.record("user", "u") is None
    assert await user_of(store, "u", 5) == ({}, [])
    await store.write("user", [RecordWrite("u", {"b": 2}, 20)])
    await store.add_history_entries([history_entry("u", "j", 30)])
    assert (await store.record("user", "u")).features == {"b": 2}
    assert await user_of(store, "u", 5) == ({"b": 2}, ["j"])


@with_store
async def test_a_click_sent_twice_counts_once(store):
    first = [
        history_entry("u", "a", 1, request_id="r"),
        history_entry("u", "b", 2, event_id="e"),
        history_entry("u", "c", 3),
    ]
    again = [
        history_entry("u", "a", 7, request_id="r"),
        history_entry("u", "b", 8, event_id="e"),
        history_entry("u", "c", 3),
    ]
    assert await store.add_history_entries([*first, *again]) == 3
    assert await store.add_history_entries([again[0], history_entry("u", "c\n", 4), *again]) == 1
    assert (await user_of(store, "u", 9))[1] == ["c\n", "c", "b", "a"]
    journalled = decode_lines((await store.read(STREAMS, None, 10_000)).lines)
    assert [(*entry.items, entry.timestamp) for entry in journalled] == [("a", 1), ("b", 2), ("c", 3), ("c\n", 4)]


@with_store
async def test_a_history_keeps_its_latest_entries_whenever_they_arrive(store):
    await store.add_history_entries([history_entry("u", str(at), at) for at in reversed(range(MAX_HISTORY + 20))])
    assert (await user_of(store, "u", 10_000))[1] == [str(at) for at in reversed(range(20, MAX_HISTORY + 20))]


@with_store
async def test_the_feed_names_each_changed_item_once(store):
    cursor, changed = await store.changes(None)
    assert changed is None
    await store.write("item", [RecordWrite("a", {"x": 1}, 1), RecordWrite("b", {}, 1)])
    await store.write("user", [RecordWrite("u", {}, 1)])
    await store.write("item", [RecordWrite("a", {}, 2, "delete")])
    cursor, changed = await store.changes(cursor)
    assert [change.items for change in changed] == [["a", "b"], ["a"]]
    await store.write("item", [RecordWrite("b", {}, 1)])
    assert await store.changes(cursor) == (cursor, [])


@with_store
async def test_a_reader_that_fell_behind_the_bounded_feed_is_told(store):
    cursor, _ = await store.changes(None)
    for at in range(10):
        await store.write("item", [RecordWrite("a" * (FEED_BYTES // 8), {}, at + 1)])
    cursor, changed = await store.changes(cursor)
    assert changed is None
    assert (await store.changes(cursor))[1] == []


def test_an_emptied_store_is_a_gap_in_the_feed(new_store):
    cursor, _ = on(new_store(), lambda store: store.changes(None))
    assert on(new_store(), lambda store: store.changes(cursor))[1] is None


@with_store
async def test_a_cancelled_read_does_not_hand_its_reply_to_the_next(store):
    await store.write("user", [RecordWrite(str(k), {"k": k}, 1) for k in range(300)])
    for turns in range(6):
        reads = [asyncio.create_task(user_of(store, str(k), 5)) for k in range(300)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for read in reads[::3]:
            read.cancel()
        for k, found in enumerate(await asyncio.gather(*reads, return_exceptions=True)):
            assert found == ({"k": k}, []) or (k % 3 == 0 and isinstance(found, asyncio.CancelledError))


def test_a_store_of_a_later_format_is_refused(new_store):
    on(location := new_store(), lambda store: store.changes(None))
    if location.startswith("redis"):
        with redis.from_url(location) as client:
            client.hset("rankd:{items}:meta", "format", 99)
    else:
        (db := sqlite3.connect(location, isolation_level=None)).execute("UPDATE meta SET format = 99")
        db.close()
    with pytest.raises(RankdError, match="format 99"):
        on(location, lambda store: store.changes(None))


def test_an_absent_redis_is_an_error_without_the_password():
    with pytest.raises(StoreUnavailable) as caught:
        on(f"redis://:secret@127.0.0.1:{free_port()}", lambda store: user_of(store, "u", 5))
    assert "secret" not in str(caught.value)


def test_a_write_after_the_sqlite_file_was_removed_is_not_lost(tmp_path):
    async def work(store):
        cursor, _ = await store.changes(None)
        shutil.rmtree(tmp_path / "state")
        await store.write("item", [RecordWrite("a", {"x": 1}, 1)])
        assert (await store.changes(cursor))[1] is None

    on(location := str(tmp_path / "state/store.sqlite"), work)
    assert on(location, lambda store: store.items(["a"])) == [{"x": 1}]
