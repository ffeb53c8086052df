"""A store that answers, and still is not fit to serve from."""

import json
import shutil
import socket

import redis

from rankd import Ranker
from rankd.registry.versions import ModelRegistry
from tests.bundles.damage import edit_manifest
from tests.loops import on
from tests.processes import eventually, free_port, metric, redis_server, service

PUT = {"items": [{"id": "a1", "features": {"section": "sport"}}]}


def degraded(http):
    """What a ranking and /readyz say."""
    return http.post("/v1/rank", json={"candidates": ["a1"]}).json()["degraded"], http.get("/readyz").json()["degraded"]


def errors(capfd):
    return [
        line["message"] for line in map(json.loads, capfd.readouterr().err.splitlines()) if line["level"] == "error"
    ]


def need_load(models, needed):
    edit_manifest(ModelRegistry(models).path("main", ModelRegistry(models).versions("main")[0]), needs_load=needed)


def test_a_store_that_lacks_the_models_data_shows_until_it_is_filled(models, tmp_path, capfd):
    need_load(models, True)
    url = f"redis://127.0.0.1:{(port := free_port())}"
    with redis_server(port, tmp_path), service(models=models, store=url) as http, redis.from_url(url) as client:
        assert degraded(http) == (["data"], ["data"])
        assert (metric(http, "rankd_store_lacks_data"), metric(http, 'rankd_degraded_total{lacks="data"}')) == (1, 1)
        eventually(lambda: any("rankd load" in message for message in errors(capfd)))
        on(url, lambda store: store.mark_filled())
        eventually(lambda: degraded(http) == ([], []))
        assert (metric(http, "rankd_store_lacks_data"), errors(capfd)) == (0, [])
        client.flushall()
        eventually(lambda: degraded(http) == (["data"], ["data"]))
    assert ["rankd restore" in message for message in errors(capfd)] == [True, True]


def test_a_model_that_needs_no_load_is_whole_on_a_new_store(models, tmp_path):
    need_load(models, False)
    with Ranker(models, tmp_path / "store.sqlite") as ranker:
        assert ranker.rank(["a1"]).degraded == []


def test_a_full_redis_shows_everywhere_but_in_rankings(models, tmp_path, capfd):
    need_load(models, False)
    url = f"redis://127.0.0.1:{(port := free_port())}"
    with redis_server(port, tmp_path), service(models=models, store=url) as http, redis.from_url(url) as client:
        http.put("/v1/items", json=PUT).raise_for_status()
        client.config_set("maxmemory", client.info()["used_memory"] // 2)
        eventually(lambda: degraded(http) == ([], ["writes"]))
        assert http.put("/v1/items", json={"items": [{"id": "a2"}]}).status_code == 503
        assert (metric(http, 'rankd_store_up{store="store"}'), metric(http, "rankd_store_refuses_writes")) == (0, 1)
        assert metric(http, "rankd_journal_fill_ratio") > 1
        assert sum("refuses writes" in message for message in errors(capfd)) == 1
        client.config_set("maxmemory", 0)
        eventually(lambda: degraded(http) == ([], []))
        assert metric(http, 'rankd_store_up{store="store"}') == 1


def test_a_worker_starts_from_its_local_copy_while_s3_hangs(models, tmp_path, monkeypatch):
    shutil.copytree(models, tmp_path / ".rankd/s3/bucket/models")
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {"ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "REGION": "us-east-1"}
        for name, value in (variables | {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        with service(models="s3://bucket/models", store=tmp_path / "store.sqlite") as http:
            assert http.post("/v1/rank", json={"candidates": ["a1"]}).json()["model"] == "main"
            silent.close()
