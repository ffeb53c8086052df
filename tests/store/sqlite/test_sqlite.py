"""The SQLite store's files: what they keep, who may read them, and what happens when they are replaced."""

import os
import random
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from rankd.clock import DAY
from rankd.errors import NotFound, RankdError, StoreUnavailable
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.store import open_store
from rankd.store.history import history_entry
from rankd.store.journal import STREAMS, JournalEntry
from rankd.store.online_counters import OnlineCounters
from rankd.store.records import RecordWrite
from tests.loops import on, user_of
from tests.processes import service


@pytest.fixture
def path(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store/store.sqlite"


def sql(path, script):
    """Run the script in another process, and return the last statement's rows as text."""
    code = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=30)\n"
    code += "print([db.execute(statement).fetchall() for statement in sys.argv[2].split(';')][-1])"
    return subprocess.run(
        [sys.executable, "-Sc", code, path, script], capture_output=True, text=True, check=True
    ).stdout


def stored_bytes(path):
    return subprocess.run(["cat", *path.parent.iterdir()], capture_output=True, check=True).stdout


async def trim_all(store):
    await store.backend.trim(*(await store.read(STREAMS, None, 0)).end)


async def put(store, *keys):
    await store.write("item", [RecordWrite(key, {"text": key * 50}, 1) for key in keys])


async def items_in(store):
    return [key async for keys in store.backend.keys("item") for key in keys]


def test_a_deleted_users_bytes_leave_the_files_while_a_service_has_them_open(path, tmp_path):
    with service(store=path, models=tmp_path / "models") as http:
        for user in ("drained", "waiting"):
            features = {"email": f"{user}@example.org", "text": f"{user}-long " * 2000}
            http.put("/v1/users", json={"users": [{"id": user, "features": features}]}).raise_for_status()
            on(str(path), lambda store, u=user: store.add_history_entries([history_entry(u, f"{u}-item", 1)]))
            if user == "drained":
                on(str(path), trim_all)
            assert f"{user}@example.org".encode() in stored_bytes(path)
            http.delete(f"/v1/users/{user}").raise_for_status()
        assert not re.search(rb"drained[@-]", stored_bytes(path))
        on(str(path), trim_all)
        assert not re.search(rb"waiting[@-]", stored_bytes(path))


def test_no_copy_of_a_row_that_moved_between_pages_outlives_the_next_trim(path):
    async def work(store):
        draw = random.Random(0)
        draw.shuffle(users := list(range(8000)))
        await store.write(
            "user", [RecordWrite(str(u), {"a": f"secret{u}." + "x" * draw.randrange(200)}, 1) for u in users]
        )
        await store.write("user", [RecordWrite(str(user), {}, 2, "delete") for user in users[:4000]])
        await trim_all(store)
        assert set(map(int, re.findall(rb"secret(\d+)\.", stored_bytes(path)))) <= set(users[4000:])

    on(str(path), work)


def test_a_deletion_is_not_acknowledged_while_a_reader_keeps_it_in_the_wal(path, monkeypatch):
    monkeypatch.setattr("rankd.store.sqlite.backend._ERASING_SECONDS", 0)

    async def work(store):
        await store.write("user", [RecordWrite("u", {"a": "secret"}, 1)])
        await trim_all(store)
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.executescript("BEGIN; SELECT * FROM meta")
            with pytest.raises(StoreUnavailable, match="another program is reading"):
                await store.write("user", [RecordWrite("u", {}, 2, "delete")])
            await put(store, "a")
        await store.write("user", [RecordWrite("u", {}, 2, "delete")])
        assert b"secret" not in stored_bytes(path)

    on(str(path), work)


def test_only_the_owner_can_read_the_stores_files(path):
    def modes():
        return {file.name.removeprefix(path.name): file.stat().st_mode & 0o777 for file in path.parent.iterdir()}

    async def work(store):
        await put(store, "a")
        assert modes() == (private := dict.fromkeys(["", "-wal", "-shm", "-lock"], 0o600))
        for file in path.parent.iterdir():
            file.chmod(0o644)
        await open_store(str(path)).close()
        assert modes() == private

    path.parent.chmod(0o755)
    umask = os.umask(0)
    try:
        on(str(path), work)
    finally:
        os.umask(umask)
    assert path.parent.stat().st_mode & 0o777 == 0o755


def test_a_missing_store_is_not_created_unless_asked(tmp_path):
    with pytest.raises(NotFound, match="no store at"):
        open_store(str(tmp_path / "folder/store.sqlite"), create=False)
    assert list(tmp_path.iterdir()) == []


def back_up(path, backup, how):
    if how == "vacuum":
        sql(path, f"VACUUM INTO '{backup}'")
    else:
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(backup)) as target:
            source.backup(target)


@pytest.mark.parametrize("how", ["vacuum", "backup"])
@pytest.mark.parametrize("restore", ["mv", "cp"])
def test_a_backup_put_into_place_does_not_meet_the_old_wal(path, tmp_path, how, restore):
    async def work(store):
        others = [open_store(str(path)) for _ in range(2)]
        await put(store, "before")
        back_up(path, tmp_path / "backup", how)
        await put(others[0], *map(str, range(500)))
        subprocess.run([restore, tmp_path / "backup", path], check=True)
        await put(others[0], "first")
        await others[1].close()
        await put(store, "second")
        await others[0].close()

    on(str(path), work)
    assert on(str(path), items_in) == ["before", "first", "second"]
    assert "[('ok',)]" in sql(path, "PRAGMA integrity_check")


def test_workers_under_load_all_go_over_to_a_backup(path, tmp_path):
    with service(workers=2, store=path, models=tmp_path / "models") as http, ThreadPoolExecutor(4) as pool:

        def send(key):
            return http.put("/v1/items", json={"items": [{"id": key, "features": {"text": key * 300}}]}).status_code

        assert send("before") < 300
        sql(path, f"VACUUM INTO '{tmp_path}/backup'")
        during = [pool.submit(send, f"during{k}") for k in range(60)]
        during[30].result()
        (tmp_path / "backup").replace(path)
        assert max(pool.map(send, after := [f"after{k}" for k in range(30)])) < 300
    found = on(str(path), items_in)
    assert {"before", *after} <= set(found)
    assert "during30" not in found
    assert "[('ok',)]" in sql(path, "PRAGMA integrity_check")


def test_a_half_copied_backup_is_left_alone_until_it_is_whole(path, tmp_path):
    async def work(store):
        await put(store, "before")
        back_up(path, backup := tmp_path / "backup", "vacuum")
        await put(store, "later")
        for size in (0, 8192):
            path.write_bytes(backup.read_bytes()[:size])
            with pytest.raises(StoreUnavailable, match="incomplete"):
                await put(store, "refused")
        shutil.copyfile(backup, path)
        assert await items_in(store) == ["before"]

    on(str(path), work)


def crash_after_writing(path):
    code = "import asyncio, os, sys; from rankd.store import open_store; from rankd.store.records import RecordWrite\n"
    code += "asyncio.run(open_store(sys.argv[1]).write('item', [RecordWrite('last', {}, 1)])); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_a_crashed_stores_wal_is_kept_unless_a_backup_has_replaced_it(path, tmp_path):
    on(str(path), lambda store: put(store, "before"))
    shutil.copy(path, tmp_path / "backup")
    crash_after_writing(path)
    copy = Path(shutil.copytree(path.parent, tmp_path / "copy")) / path.name
    assert on(str(copy), items_in) == ["before", "last"]
    shutil.copyfile(tmp_path / "backup", path)
    assert on(str(path), items_in) == ["before"]


def test_other_programs_maintenance_loses_no_write(path):
    async def work(store):
        steps = [
            "VACUUM",
            "PRAGMA wal_checkpoint",
            "ANALYZE; PRAGMA wal_checkpoint(TRUNCATE)",
            "VACUUM; PRAGMA wal_checkpoint",
        ]
        for k, step in enumerate(steps):
            await put(store, str(k))
            sql(path, step)
            path.touch()
        await put(store, "4")
        assert await items_in(store) == list("01234")

    on(str(path), work)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("days", [2, 400])
def test_a_process_whose_clock_is_ahead_expires_nothing(path, monkeypatch, days, released):
    event = ValidEvent(JournalEntry("event", 1000, "u", "r", "click", ["i"]))

    async def write(store):
        await write_events(store, [event])
        await store.write("user", [RecordWrite("gone", {}, 5, "delete")])
        await OnlineCounters(store).catch_up()

    async def look(store):
        await put(store, "a")
        counted = [key async for keys in store.backend.keys("count") for key in keys]
        return (
            len(counted),
            await user_of(store, "u", 9),
            await store.deleted_users(["gone"]),
            (await write_events(store, [event])).stored,
        )

    on(str(path), write)
    if released:
        sql(path, "DROP TABLE IF EXISTS clock; DROP TABLE IF EXISTS deletions")
    with monkeypatch.context() as ahead:
        ahead.setattr(time, "time_ns", lambda true=time.time_ns: true() + days * DAY * 10**6)
        assert on(str(path), look) == (1, ({}, ["i"]), {"gone": 5}, 0)
    assert on(str(path), look) == (1, ({}, ["i"]), {"gone": 5}, 0)


def test_histories_expire_as_the_stores_time_passes(path):
    on(str(path), lambda store: store.add_history_entries([history_entry("u", "old", 1)]))
    sql(path, f"UPDATE clock SET now = now + {179 * DAY}, boot = 'an earlier one'")
    assert on(str(path), lambda store: user_of(store, "u", 9)) == ({}, ["old"])
    sql(path, f"UPDATE clock SET now = now + {2 * DAY}")
    assert on(str(path), lambda store: user_of(store, "u", 9)) == ({}, [])
    assert on(str(path), lambda store: store.backend.read_history("u")) == []
    on(str(path), lambda store: store.add_history_entries([history_entry("u", "new", 2)]))
    assert on(str(path), lambda store: user_of(store, "u", 9)) == ({}, ["new"])


def test_health_says_that_the_disk_is_full_until_it_has_room(path, monkeypatch):
    monkeypatch.setattr("rankd.store.sqlite.backend._PROBE_SECONDS", 60)

    async def work(store):
        await put(store, "a")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path(f"{path}-wal").stat().st_size, limits[1]))
        try:
            with pytest.raises(StoreUnavailable):
                await put(store, "b" * 9999)
            refusal, found = (await store.backend.health()).refusal, await items_in(store)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "disk" in refusal
        assert found == ["a"]
        assert (await store.backend.health()).refusal is None

    on(str(path), work)


def test_it_needs_sqlite_3_24_and_uses_no_later_syntax(path, monkeypatch):
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        (db := connect(*arguments, **options)).set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    on(str(path), lambda store: put(store, "a"))
    assert any("ON CONFLICT" in statement for statement in statements)
    assert not [statement for statement in statements if re.search("RETURNING|ON CONFLICT DO UPDATE", statement)]
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 23, 1))
    with pytest.raises(RankdError, match=r"needs SQLite 3\.24"):
        open_store(str(path))
