"""The Redis backend on real servers that fill up, fail over, move slots and forbid commands."""

import asyncio
import json
from contextlib import contextmanager, suppress

import pytest
import redis
from redis.crc import key_slot

from rankd.clock import DAY
from rankd.errors import StoreUnavailable
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.store import open_store
from rankd.store.backend import CompareAndSwap
from rankd.store.history import HISTORY_TTL, history_entry
from rankd.store.journal import FEED, ITEMS, STREAMS, JournalEntry, decode_lines, stream_of
from rankd.store.online_counters import OnlineCounters
from rankd.store.records import RecordWrite
from tests.loops import Shop, on, user_of
from tests.processes import eventually, free_port, redis_server
from tests.stress.cluster import cluster, url_of

USERS = [f"u{k}" for k in range(40)]


@contextmanager
def own_server(folder):
    with redis_server(port := free_port(), folder), redis.Redis("127.0.0.1", port, protocol=2) as client:
        client.port, client.url = port, f"redis://127.0.0.1:{port}"
        yield client


@pytest.fixture
def server(tmp_path):
    with own_server(tmp_path) as client:
        yield client


@pytest.fixture(scope="module")
def primaries(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster"), node_timeout=60_000, replicas=0) as nodes:
        yield nodes


@pytest.fixture
def nodes(primaries):
    for node in primaries:
        node.run("FLUSHALL")
    return primaries


def event(user, item, type="click"):
    return ValidEvent(JournalEntry("event", 1000, user, f"r{item}", type, [item]))


async def journalled(store):
    return [(e.user, *e.items) for e in decode_lines((await store.read(STREAMS, None, 10**7)).lines)]


def fill(server, spare=0):
    """Set `maxmemory` below what the server uses."""
    server.config_set("maxmemory", server.info("memory")["used_memory"] - 300_000 + spare)


def test_retrain_drains_a_full_redis_until_it_accepts_writes_again(server, tmp_path):
    shop = Shop(tmp_path)
    shop.settings.store = server.url
    shop.hour()
    shop.on_store(lambda store: store.write("user", [RecordWrite(user, {"text": "x" * 25_000}, 1) for user in USERS]))
    shop.on_store(lambda store: store.write("user", [RecordWrite(user, {}, 2) for user in USERS]))
    fill(server)
    with pytest.raises(StoreUnavailable, match="OOM"):
        shop.on_store(lambda store: write_events(store, [event("u", "a")]))
    assert [(report["outcome"], report["rows"]) for report in shop.retrain()] == [("published", 3000)]
    assert shop.on_store(lambda store: write_events(store, [event("u", "a")])).stored == 1


def test_a_full_redis_refuses_ordinary_writes_whole_but_not_deletions_or_the_state(server):
    async def work(store):
        identify = ValidEvent(JournalEntry("event", 1000, "u", type="identify", data="cookie"))
        await write_events(store, [event("cookie", "a"), event("u", "b"), identify])
        server.config_set("maxmemory", 1)
        keys = sorted(server.keys())
        for write in (write_events(store, [event("v", "a")]), store.write("item", [RecordWrite("i", {}, 1)])):
            with pytest.raises(StoreUnavailable, match="OOM"):
                await write
        assert sorted(server.keys()) == keys
        for old, new in ((None, b"1"), (b"1", b"22")):
            assert await store.backend.swap("state", [CompareAndSwap("lease", ITEMS, old, new)]) == {}
        await OnlineCounters(store).catch_up()
        await store.write("user", [RecordWrite("u", {}, 2000, "delete")])
        assert [await store.backend.read_history(user) for user in ("u", "cookie")] == [[], []]

    on(server.url, work)


def test_the_feed_does_not_keep_a_redis_full(server):
    async def work(store):
        for _ in range(100):
            await store.backend.append(FEED, json.dumps({"items": ["i" * 20_000]}).encode() + b"\n")
        fill(server)
        cursor, _ = await store.changes(None)
        await store.backend.trim(cursor.epoch, {})
        assert await store.write("item", [RecordWrite("i", {}, 1)]) == 1
        assert [change.items for change in (await store.changes(cursor))[1]] == [["i"]]

    on(server.url, work)


@pytest.mark.parametrize(
    ("reason", "cause", "cure"),
    [
        ("OOM", "CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ("READONLY", "REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE"),
        ("NOREPLICAS", "CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
        ("NOPERM", "ACL SETUSER default -@write", "ACL SETUSER default +@all"),
    ],
)
def test_health_says_why_writes_are_refused_for_as_long_as_they_are(server, reason, cause, cure):
    async def work(store):
        await store.changes(None)
        server.execute_command(*cause.format(port=server.port).split())
        assert reason in (await store.backend.health()).refusal
        assert (await store.changes(None))[1] is None
        server.execute_command(*cure.split())
        assert (await store.backend.health()).refusal is None

    on(server.url, work)


def test_health_gives_the_share_of_maxmemory_where_redis_tells(server):
    server.config_set("maxmemory", 100 * server.info("memory")["used_memory"])
    assert 0.005 < on(server.url, lambda store: store.backend.health()).memory_fill < 0.05
    server.execute_command("ACL", "SETUSER", "default", "-info")
    assert on(server.url, lambda store: store.backend.health()) == (None, None)


def test_writes_follow_a_failover_behind_one_address(server, tmp_path):
    async def work(store):
        # These writes fill the pool with connections to the first server.
        await asyncio.gather(*(store.write("user", [RecordWrite(user, {}, 1)]) for user in USERS))
        server.config_set("port", free_port())
        successor.config_set("port", server.port)
        server.replicaof("127.0.0.1", successor.port)  # the port that it has left, so that nothing is copied
        writes = (store.backend.append(ITEMS, b"line\n") for _ in USERS)
        await asyncio.gather(*writes)
        assert int(successor.get("rankd:{items}:journal:end")) == len(b"line\n") * len(USERS)

    (tmp_path / "successor").mkdir()
    with own_server(tmp_path / "successor") as successor:
        successor.ping()
        on(server.url, work)


def test_closing_a_node_ends_the_calls_that_wait_for_it_and_leaves_no_task(server):
    """A worker closes a node that has left the cluster while it goes on serving."""

    async def work():
        store = open_store(server.url, timeout_ms=600_000)
        await store.changes(None)
        server.client_pause(600_000)
        calls = [asyncio.create_task(store.items(["i"], quick=quick)) for quick in (True, False)]
        await asyncio.sleep(0.1)
        await store.close()
        async with asyncio.timeout(30):
            errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(error) for error in errors] == [StoreUnavailable] * 2
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(work())


def test_a_key_is_listed_once_although_redis_shrinks_its_table_meanwhile(server):
    """A counter that was listed twice would count double in the trainer's snapshot."""
    counters = list(map(str, range(4000)))
    server.mset({f"rankd:{{items}}:count:{key}": 1 for key in counters})
    server.eval("for k = 1, 130000 do redis.call('SET', k, 1) end", 0)

    def table_bytes():
        return server.memory_stats()["db.0"]["overhead.hashtable.main"]

    async def work(store):
        # Whether SCAN repeats a key depends on where it was when the table shrank, so each scan pauses elsewhere.
        scans = [store.backend.keys("count") for _ in range(20)]
        listed = [[key for _ in range(k + 1) for key in await anext(scan)] for k, scan in enumerate(scans)]
        server.eval("for k = 1, 130000 do redis.call('DEL', k) end", 0)
        eventually(lambda: table_bytes() < 500_000)
        for scan, keys in zip(scans, listed, strict=True):
            keys += [key async for page in scan for key in page]
            assert sorted(keys, key=int) == counters

    on(server.url, work)


def commands_run(server):
    return sum(row["calls"] for row in server.info("commandstats").values())


def test_a_user_with_thousands_of_types_costs_no_script_much(server):
    def largest_script():
        """Return the most commands that one script has run since the last call."""
        server.echo("end")
        most = count = 0
        while (seen := monitor.next_command())["command"] != "ECHO end":
            most = max(most, count := count + 1 if seen["client_type"] == "lua" else 0)
        return most

    async def send(store):
        before = commands_run(server)
        assert (await write_events(store, [event("u", "a", f"t{k}") for k in range(300)])).stored == 300
        assert commands_run(server) - before < 300 * 15
        await store.add_history_entries([history_entry("u", "a", 1, type=f"t{k}") for k in range(300, 3000)])

    on(server.url, send)
    server.pexpire(f"rankd:{{{stream_of('u')}}}:click:u", DAY)
    with server.monitor() as monitor:
        on(server.url, lambda store: write_events(store, [event("u", "b")]))
        assert largest_script() < 30
        on(server.url, lambda store: store.write("user", [RecordWrite("u", {}, 2000, "delete")]))
        assert largest_script() < 500
    assert server.keys("*:did:*") + server.keys("*:click:*") == []


def test_an_entry_renews_all_of_its_users_histories(server):
    on(server.url, lambda store: write_events(store, [event("u", "a", "purchase"), event("u", "a", "like")]))
    for add in (
        lambda store: write_events(store, [event("u", "b")]),
        lambda store: store.add_history_entries([history_entry("u", "c", 1)]),
    ):
        for key in server.keys("*:u"):
            server.pexpire(key, DAY)
        on(server.url, add)
        assert [server.pttl(key) > HISTORY_TTL - DAY for key in server.keys("*:u")] == [True] * 4


def test_a_full_history_of_impressions_keeps_its_compact_encoding(redis_url):
    async def work(store):
        for k in range(3):
            shown = [f"item{j}" for j in range(100)]
            await write_events(store, [ValidEvent(JournalEntry("event", k, "w", f"r{k}", "impression", shown))])

    on(redis_url, work)
    with redis.from_url(redis_url) as client:
        (key,) = client.keys("*:did:*:w")
        assert (client.zcard(key), client.object("encoding", key)) == (120, b"listpack")


def test_a_deletion_removes_a_history_that_began_while_it_ran(server, monkeypatch):
    async def work(store):
        find, late = store.backend._types_to_delete, [history_entry("u", "a", 1, type="late")]

        async def overtaken(*arguments):
            found = await find(*arguments)
            await store.add_history_entries([late.pop()] if late else [])
            return found

        monkeypatch.setattr(store.backend, "_types_to_delete", overtaken)
        assert await store.write("user", [RecordWrite("u", {}, 2000, "delete")]) == 1

    on(server.url, work)
    assert server.keys("*:u") == [f"rankd:{{{stream_of('u')}}}:user:u".encode()]


WRITES = {
    "event": lambda store: write_events(store, [event("u", "b")]),
    "history": lambda store: store.add_history_entries([history_entry("u", "b", 2000)]),
    "deletion": lambda store: store.write("user", [RecordWrite("u", {}, 3000, "delete")]),
}


@pytest.mark.parametrize("moved", ["*:end", "*:did:*", "*:journal", "*:click:*"])
@pytest.mark.parametrize("kind", WRITES)
def test_a_write_to_a_slot_that_is_half_moved_is_done_whole_or_not_at_all(nodes, kind, moved):
    url, slot = url_of(nodes), key_slot(stream_of("u").encode())
    on(url, lambda store: store.write("user", [RecordWrite("u", {"a": 1}, 1)]))
    on(url, lambda store: write_events(store, [event("u", "a")]))
    source, target, other = sorted(nodes, key=lambda node: -node.run("CLUSTER", "COUNTKEYSINSLOT", slot))

    def migrate(pattern):
        source.run("MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "KEYS", *source.run("KEYS", pattern))

    target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", source.run("CLUSTER", "MYID"))
    source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", target.run("CLUSTER", "MYID"))
    migrate(moved)
    with suppress(StoreUnavailable):
        on(url, WRITES[kind])
    migrate(f"*{{{stream_of('u')}}}*")
    for node in (target, source, other):
        node.run("CLUSTER", "SETSLOT", slot, "NODE", target.run("CLUSTER", "MYID"))

    async def retry(store):
        outcome = (await user_of(store, "u", 9))[1], len(await journalled(store))
        done = [] if kind == "deletion" else ["b", "a"], 3
        assert outcome in ((["a"], 2), done)
        if outcome != done:
            await WRITES[kind](store)
        assert ((await user_of(store, "u", 9))[1], len(await journalled(store))) == done

    on(url, retry)


def test_a_server_that_enforces_slots_but_does_not_list_them_works(nodes):
    for node in nodes:
        node.run("ACL", "SETUSER", "managed", "on", ">secret", "~*", "+@all", "-cluster")
    url = f"redis://managed:secret@127.0.0.1:{nodes[0].port}"

    async def listed(store):
        return sorted([key async for keys in store.backend.keys("user") for key in keys])

    # Each call opens the store anew, and so starts without knowing that there are slots.
    assert on(url, lambda store: write_events(store, [event(user, "a") for user in USERS])).stored == len(USERS)
    assert on(url, lambda store: store.load_records("user", USERS, ['{"a":1}'] * 40, [1] * 40)) == len(USERS)
    assert on(url, lambda store: store.add_history_entries([history_entry(user, "b", 2000) for user in USERS])) == len(
        USERS
    )
    assert [on(url, lambda store, u=user: user_of(store, u, 9)) for user in USERS] == [({"a": 1}, ["b", "a"])] * 40
    assert len(on(url, journalled)) == 3 * len(USERS)
    assert on(url, listed) == on(url_of(nodes), listed) == sorted(USERS)
    assert on(url, lambda store: store.backend.health()) == (None, None)
    deletions = [
        CompareAndSwap(
            u, stream_of(u), b'{"features":{"a":1},"replaced_at":1,"loaded":true}', b"{}", user=u, forget=True
        )
        for u in USERS
    ]
    assert on(url, lambda store: store.backend.swap("user", deletions)) == {}
    assert [node.run("KEYS", "*:did:*") for node in nodes] == [[]] * 3
