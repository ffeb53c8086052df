"""Quick versions of `make stress`. They check what happens; the benchmark checks how soon."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.processes import eventually, metric, service
from tests.stress.crashes import is_alive
from tests.stress.traffic import Traffic, requests


def test_excess_load_is_refused_with_retry_after_and_the_rest_is_answered(models, tmp_path):
    with service(models=models, store=tmp_path / "store.sqlite", queue_ms=None) as http:
        traffic = Traffic(http.base_url.port, requests(20, 200))
        capacity = traffic.capacity(1)
        with traffic.arriving(3 * capacity) as answers:
            eventually(lambda: metric(http, "rankd_shed_total") > 50 and http.get("/healthz").is_success)
        assert {(answer.status, answer.retry_after) for answer in answers} == {(200, False), (503, True)}
        eventually(lambda: http.post("/v1/rank", json={"candidates": ["a1"]}).is_success)


def test_requests_that_queued_during_a_stall_are_all_answered(models, tmp_path):
    """The queue is short enough to drain within the rule's interval on a machine that is many times slower."""
    body = b'{"candidates": ["a1"]}'
    request = b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    with service(models=models, store=tmp_path / "store.sqlite", queue_ms=1) as http, ExitStack() as stack:
        http.post("/v1/rank", content=body).raise_for_status()
        (worker := psutil.Process(http.pid)).suspend()
        try:
            address = "127.0.0.1", http.base_url.port
            clients = [stack.enter_context(socket.create_connection(address)) for _ in range(40)]
            for client in clients:
                client.sendall(request)
        finally:
            worker.resume()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_large_requests_under_overload_are_not_crowded_out_by_refusals(models, tmp_path):
    """Refusals are paced by the answers, however eagerly their callers retry."""
    with service(models=models, store=tmp_path / "store.sqlite", queue_ms=1) as http:
        traffic = Traffic(http.base_url.port, requests(5, 600, items=600))
        eventually(lambda: traffic.capacity(3, 60) and metric(http, "rankd_shed_total"))
        answered, refused = (sum(answer.status == status for answer in traffic.answers) for status in (200, 503))
        assert answered + refused == len(traffic.answers)
        assert refused <= 4 * answered + 60 * 5  # each caller is also refused when it has waited for a second


def test_small_requests_are_answered_during_a_large_one(models, tmp_path):
    with service(models=models, store=tmp_path / "store.sqlite") as http, ThreadPoolExecutor() as threads:
        large = threads.submit(http.post, "/v1/rank", json={"candidates": list(range(10_000)), "top_k": 1})
        small = [http.post("/v1/rank", json={"candidates": [7]}).json()["items"] for _ in iter(large.done, True)]
        assert len(small) > 10
        assert large.result().json()["items"][0]["score"] == pytest.approx(small[0][0]["score"], abs=1e-6)


def test_slow_bodies_time_out_and_cannot_take_more_than_their_room(models, tmp_path):
    head = b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"
    with service(models=models, store=tmp_path / "store.sqlite", body_seconds=2, max_body_bytes=10**6) as http:
        clients = [socket.create_connection(("127.0.0.1", http.base_url.port)) for _ in range(10)]
        for client in clients:
            client.sendall(head + b" " * 900_000)
        assert http.post("/v1/rank", json={"candidates": ["a1"]}).is_success
        statuses = [int(client.recv(12)[9:]) for client in clients]
        for client in clients:
            client.close()
        assert set(statuses) == {408, 503}
        assert statuses.count(408) <= 5
        assert http.post("/v1/events", content=b'{"events": []}'.ljust(900_000)).is_success
        for path in ("rank", "events"):
            assert http.post(f"/v1/{path}", content=b'{"candidates": ' + b"[" * 500_000).status_code == 422


def test_a_stop_answers_what_has_begun_and_logs_json(models, tmp_path, capfd):
    body = b'{"candidates": ["a1"], "request_id": "last\\nline"}'
    with service(models=models, store=tmp_path / "store.sqlite", log_rankings=1) as http:
        client = socket.create_connection(("127.0.0.1", http.base_url.port))
        client.sendall(b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
        http.get("/healthz")
        psutil.Process(http.pid).terminate()
        time.sleep(0.5)
        client.sendall(body)
        assert client.recv(12) == b"HTTP/1.1 200"
        client.close()
    lines = list(map(json.loads, capfd.readouterr().err.splitlines()))
    assert [line["request_id"] for line in lines if line["message"] == "Ranked."] == ["last\nline"]


def test_workers_do_not_outlive_their_supervisor(tmp_path):
    with service(2, models=tmp_path, store=tmp_path / "store.sqlite") as http:
        http.get("/healthz")
        workers = (parent := psutil.Process(http.pid)).children()
        parent.kill()
        assert eventually(lambda: len(workers) >= 2 and not any(map(is_alive, workers)))
