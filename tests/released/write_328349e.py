"""How 328349e.tar.xz was made. It runs against that commit only:

    git worktree add /tmp/released 328349e && cd /tmp/released
    PYTHONPATH=service:training:. python <this file> <the archive to write>

The archive holds one simulated project on each store: trained, loaded, served for three hours and retrained for two,
so that the third hour's events wait in the store. `expected.json` has what that commit then answered.
"""

import io
import json
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import redis
from rankd.store.counting import Counters
from rankd_training.data.simulator import Site

from rankd.clock import HOUR, system_clock
from rankd_training.jobs.load import load
from rankd_training.jobs.train import train
from tests.loops import START, Shop, service_on
from tests.processes import eventually, free_port, redis_server

REQUESTS = [
    {"user_id": user, "context": {"device": "phone"}, "candidates": ["a50", "a55", "a58", "a59", "fresh", "unseen"]}
    for user in ("u1", "u2", "u3", "stranger", None)
]
RECORDS = ["users/u1", "users/u2", "users/u3", "users/u4", "items/a55", "items/a58", "items/a59", "items/fresh"]


def send_hour(http, shop, random):
    start = shop.clock.now
    for visit in range(40):
        shop.clock.now = start + 1 + visit * 60_000
        about = {"user_id": f"u{random.integers(5, 30) if visit else 1}", "request_id": f"live{shop.clock.now}"}
        candidates = [f"a{k}" for k in 45 + random.choice(14, 8, replace=False)]
        http.post("/v1/rank", json=about | {"context": {"device": "phone"}, "candidates": candidates})
        shop.clock.now += 1000
        events = [about | {"type": "impression", "item_ids": candidates, "positions": list(range(8))}]
        events += [about | {"type": "click", "item_id": item} for item in candidates if random.random() < 0.11]
        http.post("/v1/events", json={"events": events}).raise_for_status()
    eventually(lambda: not http.engine.recorder._waiting)
    shop.clock.now = start + HOUR


def write_project(folder, store):
    Site(START, users=30, articles=60).write(folder, 300)
    text = (folder / "rankd.toml").read_text().split("[models.din]")[0] + "dim = 4\nhidden = [16]\n"
    shop, random = Shop(folder, store, text), np.random.default_rng(0)
    train(shop.config, shop.settings.models, clock=shop.clock)
    load(shop.config, shop.settings.store, clock=shop.clock)
    with service_on(shop.clock, shop.settings) as http:
        shop.clock.now += 1
        http.put("/v1/items", json={"items": [{"id": "fresh", "features": {"section": "sport", "title": "Derby"}}]})
        http.patch("/v1/items", json={"items": [{"id": "a55", "features": {"section": "patched"}}]})
        http.delete("/v1/users/u3")
        http.delete("/v1/items/a59")
        shop.clock.now = START
        for hour in range(3):
            send_hour(http, shop, random)
            if hour < 2:
                reports = shop.retrain()
                assert [report["outcome"] for report in reports] == ["published"], reports
    shop.on_store(lambda store: Counters(store).catch_up())
    with service_on(shop.clock, shop.settings) as http:
        expected = {
            "now": shop.clock(),
            "written": system_clock(),
            "waiting_rows": 40 * 8,
            "rankings": [[request, http.post("/v1/rank", json=request).json()] for request in REQUESTS],
            "records": {path: http.get(f"/v1/{path}").json() for path in RECORDS},
        }
    (folder / "expected.json").write_text(json.dumps(expected))


def redis_contents(url):
    """Each key with its type, value and remaining life. Unlike DUMP's output, any Redis can take it."""
    with redis.from_url(url, decode_responses=True, encoding="latin-1", protocol=2) as client:
        read = {
            "string": client.get,
            "hash": client.hgetall,
            "set": lambda key: sorted(client.smembers(key)),
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
            "stream": client.xrange,
        }
        return [[key, kind := client.type(key), read[kind](key), client.pttl(key)] for key in sorted(client.keys())]


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, redis_server(port := free_port(), scratch):
        root, url = Path(scratch, "projects"), f"redis://127.0.0.1:{port}"
        write_project(root / "sqlite", str(root / "sqlite/.rankd/store.sqlite"))
        write_project(root / "redis", url)
        (root / "redis/redis.json").write_text(json.dumps(redis_contents(url)))
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            for path in sorted(root.rglob("*"), key=lambda path: (path.name, path)):
                if path.is_file() and not path.name.endswith("lock"):
                    (member := tarfile.TarInfo(str(path.relative_to(root)))).size = len(content := path.read_bytes())
                    archive.addfile(member, io.BytesIO(content))
