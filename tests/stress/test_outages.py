import signal
import subprocess

import pytest
import redis

from rankd.settings import Settings
from rankd_training.jobs.load import load
from tests.loops import Shop
from tests.processes import eventually, free_port, metric, redis_server, running, service
from tests.stress.cluster import cluster, has_failed_over, url_of
from tests.stress.crashes import Crashing
from tests.stress.traffic import Traffic, requests

CLICK = {"events": [{"type": "click", "user_id": "u7", "item_id": "a1", "event_id": "once"}]}


def whole_again(answers):
    return eventually(lambda: len(answers) > 40 and not any(answer.degraded for answer in answers[-40:]))


def test_a_frozen_redis_degrades_rankings_refuses_writes_and_is_taken_back(site, models, tmp_path):
    url = f"redis://127.0.0.1:{(port := free_port())}"
    with redis_server(port, tmp_path) as server, service(models=models, store=url, store_timeout_ms=None) as http:
        load(site.config, url)
        with Traffic(http.base_url.port, requests(20, 20)).arriving(60) as answers:
            whole_again(answers)
            server.send_signal(signal.SIGSTOP)
            try:
                assert http.post("/v1/events", json=CLICK).status_code == 503
                assert http.post("/v1/rank", json={"candidates": ["a1"], "user_id": "u7", "request_id": "dark"}).json()[
                    "degraded"
                ] == ["store"]
            finally:
                server.send_signal(signal.SIGCONT)
            whole_again(answers)
        assert {answer.status for answer in answers} == {200}
        http.post("/v1/events", json=CLICK).raise_for_status()
        with redis.from_url(url) as client:
            assert sum(str(client.xrange(key)).count("click") for key in client.keys("rankd:*:journal")) == 1
            assert eventually(
                lambda: '"dark"' in (text := str(client.xrange("rankd:{rankings}:journal"))) and "degraded" in text
            )
            client.flushall()
        eventually(lambda: metric(http, "rankd_store_emptied_total") == 1)


def test_the_loop_runs_on_a_cluster_and_outlasts_a_failover(site, models, tmp_path):
    with cluster(tmp_path) as nodes:
        (folder := tmp_path / "shop").mkdir()
        shop = Shop(folder, url := url_of(nodes))
        shop.hour()
        assert [(report["outcome"], report["rows"]) for report in shop.retrain()] == [("published", 3000)]
        load(site.config, url)
        assert all(node.run("DBSIZE") for node in nodes[:3])
        with service(models=models, store=url, store_timeout_ms=None) as http:
            histories = [http.get(f"/v1/users/u{k}").json() for k in range(20)]
            with Traffic(http.base_url.port, requests(50, 20)).arriving(60) as answers:
                whole_again(answers)
                nodes[0].process.kill()
                eventually(lambda: answers[-1].degraded)
                eventually(lambda: has_failed_over(nodes, nodes[0]))
                whole_again(answers)
            assert {answer.status for answer in answers} == {200}
            assert [http.get(f"/v1/users/u{k}").json() for k in range(20)] == histories
            for k in range(20):
                assert http.delete(f"/v1/users/u{k}").is_success
                assert http.get(f"/v1/users/u{k}").status_code == 404


def test_every_acknowledged_event_is_there_once_after_kills(tmp_path):
    with Crashing(tmp_path, tmp_path / "store.sqlite") as system:
        for victim in ("worker", "service", "trainer"):
            system.crash(victim)
        system.wait_for_events()
    lost, repeated, broken, bundles = system.audit()
    assert (lost, repeated, broken, bundles > 0) == (0, 0, 0, True)


@pytest.mark.parametrize("password", ["s3cret-word", "wr0ng-word"])
def test_redis_with_tls_and_a_password_which_stays_out_of_the_log(tmp_path, capfd, password):
    port, key, certificate = free_port(), tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
    command += ["--tls-cert-file", certificate, "--tls-key-file", key, "--requirepass", "s3cret-word", "--save", ""]
    url = f"rediss://:{password}@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    with running(command, port, stdout=subprocess.DEVNULL), service(models=tmp_path, store=url) as http:
        reply = http.post("/v1/events", json=CLICK)
        assert reply.status_code == (200 if password == "s3cret-word" else 503)
    assert password not in reply.text + "".join(capfd.readouterr()) + repr(Settings(store=url))
