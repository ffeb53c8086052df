"""The projects that commit 328349e stored, unpacked as if it had written them just now."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import redis

from rankd.clock import system_clock
from tests.loops import Shop


def unpack(folder, store):
    """The project for that kind of store, and what 328349e answered. A Redis store must be empty."""
    kind = "redis" if store.startswith("redis") else "sqlite"
    with tarfile.open(Path(__file__).with_name("328349e.tar.xz")) as archive:
        archive.extractall(folder)
    folder = folder / kind
    expected = json.loads((folder / "expected.json").read_text())
    if kind == "redis":
        fill_redis(store, json.loads((folder / "redis.json").read_text()))
    else:
        with closing(sqlite3.connect(store := str(folder / ".rankd/store.sqlite"))) as database, database:
            database.execute("UPDATE records SET expires = expires + ?", [system_clock() - expected["written"]])
    shop = Shop(folder, store, (folder / "rankd.toml").read_text())
    shop.clock.now = expected["now"]
    return shop, expected


def fill_redis(url, contents):
    with redis.from_url(url, encoding="latin-1") as client:
        for key, kind, value, life in contents:
            match kind:
                case "string":
                    client.set(key, value)
                case "hash":
                    client.hset(key, mapping=value)
                case "set":
                    client.sadd(key, *value)
                case "zset":
                    client.zadd(key, value)
                case "stream":
                    for id, fields in value:
                        client.xadd(key, fields, id)
            if life > 0:
                client.pexpire(key, life)
