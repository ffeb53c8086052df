"""Swaps, several workers, outages and metrics, on real processes."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from rankd.registry.versions import ModelRegistry
from rankd_training.jobs.load import load
from tests.bundles.damage import DAMAGE, republish, truncated
from tests.processes import eventually, free_port, metric, redis_server, service

REQUEST = {"user_id": "u7", "candidates": ["a1", "a2", "a3"], "timestamp": 1}
RANKED = 'rankd_requests_total{route="/v1/rank",status="200"}'


def rank(http):
    return http.post("/v1/rank", json=REQUEST).raise_for_status().json()


def everywhere(http, key):
    """The distinct values that twenty replies have."""
    return {str(rank(http)[key]) for _ in range(20)}


def test_versions_swap_under_load_with_no_failed_request(models, new_store):
    store, done = ModelRegistry(models), threading.Event()
    first = store.versions("main")[0]
    with service(2, models=models, store=new_store()) as http, ThreadPoolExecutor(3) as threads:

        def traffic():
            return {str(rank(http)["items"]) for _ in iter(done.is_set, True)}

        callers = [threads.submit(traffic) for _ in range(3)]
        try:
            second = republish(models)
            eventually(lambda: everywhere(http, "version") == {second})
            for damage in DAMAGE.values():
                republish(models, damage)
            eventually(
                lambda: metric(http, 'rankd_model_loads_total{model="main",outcome="rejected"}') == 2 * len(DAMAGE)
            )
            assert everywhere(http, "version") == {second}
            assert len(http.get("/v1/models").json()["rejected"]) == len(DAMAGE)
            store.pin("main", first)
            third = republish(models)
            eventually(lambda: everywhere(http, "version") == {first})
            store.unpin("main")
            eventually(lambda: everywhere(http, "version") == {third})
        finally:
            done.set()
        assert len(set().union(*(caller.result() for caller in callers))) == 1


def test_day_one_keeps_the_order_until_a_whole_model_arrives(models, tmp_path):
    version = ModelRegistry(models).versions("main")[0]
    whole = (models / "main" / version / "embeddings.npy").read_bytes()
    truncated(models / "main" / version)
    with service(models=tmp_path / "later", store=tmp_path / "store.sqlite") as http:
        reply = rank(http)
        assert (reply["degraded"], reply["items"]) == (
            ["model"],
            [{"id": id, "score": None} for id in REQUEST["candidates"]],
        )
        assert http.get("/readyz").json() == {"status": "degraded", "degraded": ["model"]}
        models.rename(tmp_path / "later")
        eventually(lambda: http.get("/readyz").status_code == 503)
        (tmp_path / "later/main" / version / "embeddings.npy").write_bytes(whole)
        eventually(lambda: rank(http)["version"] == version)


def test_a_write_reaches_every_workers_cache_and_outlasts_kill_9(models, new_store):
    location = new_store()
    with service(models=models, store=location) as writer, service(models=models, store=location) as reader:
        before = rank(reader)["items"]
        writer.put("/v1/items", json={"items": [{"id": "a1", "features": {"section": "sport"}}]}).raise_for_status()
        after = rank(writer)["items"]
        psutil.Process(writer.pid).kill()
        assert after != before
        eventually(lambda: rank(reader)["items"] == after, 5)


def test_a_warm_request_makes_one_round_trip_to_redis(site, models, tmp_path):
    port, asked = free_port(), []

    def relay(source, target, log):
        with source, target:
            while data := source.recv(1 << 16):
                log.append(data)
                target.sendall(data)

    def proxy(listener):
        with suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((client, server, asked), (server.dup(), client.dup(), [])):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with redis_server(port, tmp_path), socket.create_server(("127.0.0.1", 0)) as listener:
        load(site.config, f"redis://127.0.0.1:{port}")
        threading.Thread(target=proxy, args=[listener], daemon=True).start()
        with service(models=models, store=f"redis://127.0.0.1:{listener.getsockname()[1]}") as http:
            rank(http)
            asked.clear()
            assert everywhere(http, "degraded") == {"[]"}
            assert len([data for data in asked if b":user:" in data or b":click:" in data or b":item:" in data]) == 20


def test_without_redis_ranking_goes_on_and_writes_are_refused(site, models, tmp_path):
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    with service(models=models, store=url) as http:
        unknown = rank(http)
        assert unknown["degraded"] == ["store"]
        assert http.put("/v1/items", json={"items": [{"id": "a"}]}).status_code == 503
        with redis_server(port, tmp_path), redis.from_url(url) as client:
            load(site.config, url)
            eventually(lambda: not (reply := rank(http))["degraded"] and reply["items"] != unknown["items"])
            client.client_kill_filter(skipme=True)
            assert everywhere(http, "degraded") == {"[]"}
            client.flushall()
            eventually(lambda: rank(http)["items"] == unknown["items"])


def test_a_start_removes_the_metric_files_of_a_killed_service_and_no_others(models, tmp_path):
    def folder(http):
        mapped = (Path(part.path) for part in psutil.Process(http.pid).memory_maps())
        return next(path.parent for path in mapped if "rankd-metrics-" in path.parent.name)

    settings = {"models": models, "store": tmp_path / "store.sqlite"}
    with service(**settings) as running:
        with service(**settings) as killed:
            left = folder(killed)
            psutil.Process(killed.pid).kill()
        with service(**settings):
            assert (left.exists(), folder(running).exists()) == (False, True)


def test_metrics_count_the_requests_of_all_workers_dead_ones_too(models, tmp_path):
    with service(2, models=models, store=tmp_path / "store.sqlite") as http:
        eventually(lambda: metric(http, "rankd_model_loads_total") == 2)
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(lambda _: rank(http), range(120)))
        for worker in psutil.Process(http.pid).children():
            if "spawn_main" in " ".join(worker.cmdline()):
                worker.kill()
                eventually(lambda dead=worker: not dead.is_running())
        eventually(lambda: metric(http, "rankd_model_loads_total") == 4)
        assert (metric(http, RANKED), metric(http, "rankd_candidates_total")) == (120, 360)
