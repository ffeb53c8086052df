"""A split between two models, as the commands, the metrics, Prometheus and the dashboard see it."""

import json
import subprocess
from collections import Counter

import httpx
import numpy as np
import pytest
import yaml

from rankd.clock import HOUR, system_clock
from rankd.registry.traffic_split import BUCKETS, ClickTally, TrafficSplit
from rankd.registry.versions import ModelRegistry
from tests.bundles.damage import republish, truncated
from tests.loops import CONFIG, Shop
from tests.processes import ROOT, eventually, free_port, metric, rankd, running, service


def test_a_growing_share_keeps_its_users_and_a_missing_model_loses_them():
    small, large = ([TrafficSplit({"a": 1 - b, "b": b}).choose(str(k), "ab") for k in range(5000)] for b in (0.1, 0.5))
    assert (small.count("b"), large.count("b")) == pytest.approx((500, 2500), abs=100)
    assert ("b", "a") not in set(zip(small, large, strict=True))
    assert TrafficSplit({"a": 0.1, "b": 0.9}).choose("u", "a") == "a"


def test_the_click_rates_interval_holds_the_truth_though_users_differ():
    random, held = np.random.default_rng(0), 0
    for _ in range(400):
        shown, bucket = random.integers(1, 100, 600), random.integers(BUCKETS, size=600)
        sums = [np.bincount(bucket, x, BUCKETS) for x in (shown, random.binomial(shown, random.beta(1, 4, 600)))]
        low, high = ClickTally(buckets={"m": np.transpose(sums).astype(int).tolist()}).rates()["m"].interval
        held += low < 0.2 < high
    assert 0.92 < held / 400 < 0.98


def test_a_rollback_skips_a_broken_version_and_reaches_every_replica(models, tmp_path):
    first, _, last = ModelRegistry(models).versions("main")[0], republish(models, truncated), republish(models)
    settings = {"models": models, "store": tmp_path / "store.sqlite"}
    with service(**settings) as one, service(**settings) as two:

        def versions():
            return {http.post("/v1/rank", json={"candidates": [1]}).json()["version"] for http in (one, two)}

        assert versions() == {last}
        rankd("models", "rollback", cwd=tmp_path)
        eventually(lambda: versions() == {first})
    assert "no sound version before" in rankd("models", "rollback", cwd=tmp_path, check=False).stderr


def test_each_alert_fires_in_its_test_and_has_its_answer_in_the_runbook():
    subprocess.run(["promtool", "test", "rules", "alerts.test.yml"], cwd=ROOT / "docker", check=True)
    for rule in yaml.safe_load((ROOT / "docker/alerts.yml").read_text())["groups"][0]["rules"]:
        assert all(rule["alert"] in (ROOT / file).read_text() for file in ("docs/runbook.md", "docker/alerts.test.yml"))


def test_a_split_is_counted_and_every_query_of_the_dashboard_has_data(tmp_path):
    shop, port = Shop(tmp_path, config=CONFIG + '[models.plain]\ntype = "lr"'), free_port()
    shop.clock.now = (system_clock() // HOUR - 2) * HOUR
    for _ in range(2):
        shop.hour()
    shop.retrain()
    rankd("models", "split", "main=1", "plain=1", cwd=tmp_path)
    with service(2, models=shop.settings.models, store=shop.settings.store) as http:
        shipped = (ROOT / "docker/prometheus.yml").read_text().replace("alerts.yml", str(ROOT / "docker/alerts.yml"))
        shipped = shipped.replace("service:8000", f"127.0.0.1:{http.base_url.port}").replace("15s", "1s")
        (tmp_path / "p.yml").write_text(shipped)
        command, sent = ["prometheus", "--config.file=p.yml", f"--web.listen-address=127.0.0.1:{port}"], Counter()

        def query(text):
            reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": text}, trust_env=False)
            return (
                [x for row in reply.json()["data"]["result"] if (x := float(row["value"][1])) == x]
                if reply.is_success
                else []
            )

        def visit(user):
            ranking = http.post("/v1/rank", json={"user_id": user, "candidates": [1, 2, 3, "new"]}).json()
            events = [{"type": "impression", "item_ids": [1, 2, 3, "new"]}]
            events += [{"type": "click", "item_ids": [1, 3] if ranking["model"] == "main" else [1]}]
            http.post(
                "/v1/events",
                json={"events": [e | {"user_id": user, "request_id": ranking["request_id"]} for e in events]},
            )
            sent[ranking["model"]] += 1
            return ranking["model"]

        with running(command, port, cwd=tmp_path, stderr=subprocess.DEVNULL):
            assert [visit(f"v{k}") for k in range(30)] == [visit(f"v{k}") for k in range(30)]
            eventually(lambda: query("sum(rankd_score_count)") == [240], 60)
            assert query('sum(rankd_requests_total{route="/v1/rank"})') == [60]
            assert query('sum(rankd_unknown_values_total{field="item_id"})') == [60]
            assert metric(http, 'rankd_values_total{field="item_id"') == 240
            shop.clock.now = system_clock() + HOUR // 6
            shop.retrain()
            rates = json.loads(rankd("models", "split", "--json", cwd=tmp_path).stdout)["click_rates"]
            expected = {"main": (4 * sent["main"], 0.5), "plain": (4 * sent["plain"], 0.25)}
            assert {name: (rate["shown"], rate["rate"]) for name, rate in rates.items()} == expected
            for panel in json.loads((ROOT / "docker/dashboard.json").read_text())["panels"]:
                for text in (target["expr"].replace("$__rate_interval", "1m") for target in panel["targets"]):
                    eventually(lambda text=text: query(text) or not visit("v1"))
