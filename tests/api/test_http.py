"""The HTTP contract, on a real server."""

import json
import socket
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.processes import service


@pytest.fixture(scope="module")
def http(site, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "store.sqlite"
    with service(models=site.models, store=store, max_candidates=50, max_body_bytes=20_000) as client:
        yield client


def score(http, item, **request):
    return http.post("/v1/rank", json={"candidates": [item], "timestamp": 1, **request}).json()["items"][0]["score"]


def test_a_rank_request_needs_only_candidates(http, site):
    reply = http.post("/v1/rank", content='{"candidates": [12345678901234567890123, 12345678901234567890124]}').json()
    assert [item["id"] for item in reply.pop("items")] == [12345678901234567890123, 12345678901234567890124]
    assert reply.pop("request_id") != http.post("/v1/rank", json={"candidates": []}).json()["request_id"]
    version, missing = site.trained["main"].version, ["device", "query", "retrieval"]
    assert reply == {"model": "main", "version": version, "degraded": [], "ignored": [], "missing": missing}


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("POST rank", "{", "body"),
        ("POST rank", "[" * 5000, "body"),
        ("POST rank", b'{"candidates": ["\xff"]}', "body"),
        ("POST rank", {}, "candidates"),
        ("POST rank", {"candidates": [], "topk": 1}, "topk"),
        ("POST rank", {"candidates": [], "top_k": 0}, "top_k"),
        ("POST rank", {"candidates": [], "model": "../x"}, "model"),
        ("POST rank", {"candidates": [], "timestamp": "soon"}, "timestamp"),
        ("POST rank", {"candidates": [], "user_id": "u" * 300}, "user_id"),
        ("POST rank", {"candidates": ["a", None]}, "candidates[1]"),
        ("POST rank", {"candidates": ["a", ""]}, "candidates[1]"),
        ("POST rank", {"candidates": [1e20]}, "candidates[0]"),
        ("POST rank", {"candidates": [{"features": {}}]}, "candidates[0].id"),
        ("POST rank", {"candidates": [{"id": "a", "featurs": {}}]}, "candidates[0].featurs"),
        ("POST rank", {"candidates": [{"id": "a", "features": {"picture": [1]}}]}, "candidates[0].features.picture"),
        ("POST rank", {"candidates": ["a"], "user": {"age": "old"}}, "user.age"),
        ("POST rank", {"candidates": ["a"], "context": {"device": ["a"]}}, "context.device"),
        ("POST rank", {"candidates": ["a"], "history": ["a", ""]}, "history[1]"),
        ("POST events", {"events": [{"type": "click", "user_id": "u"}]}, "events[0].item_id"),
        ("POST events", {"events": [{"type": "click", "item": "a"}]}, "events[0].item"),
        ("PUT items", {"items": [{"id": "a", "features": {"published": "soon"}}]}, "items[0].features.published"),
        ("PUT items", {"items": [{"id": "a\0b"}]}, "items[0].id"),
        ("PATCH users", {"users": [{"id": "u", "updated_at": "2999-01-01"}]}, "users[0].updated_at"),
    ],
)
def test_bad_input_gets_a_problem_document_that_names_the_field(http, route, body, field):
    method, path = route.split()
    reply = http.request(method, f"/v1/{path}", content=json.dumps(body) if isinstance(body, dict) else body)
    assert (reply.status_code, reply.headers["content-type"]) == (422, "application/problem+json")
    assert reply.json()["field"] == field


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12), st.lists, max_leaves=4
)
names = st.sampled_from(
    ["age", "device", "query", "item_id", "topics", "title", "published", "picture", "words", "retrieval"]
)
features = st.dictionaries(names, anything, max_size=2)
optional = {"user_id": anything, "context": features, "user": features, "history": anything, "timestamp": anything}


@settings(max_examples=300)
@given(st.text(min_size=1, max_size=4) | anything, features, st.fixed_dictionaries({}, optional=optional))
def test_no_value_causes_a_500_or_a_score_that_is_no_number(http, id, values, others):
    record = {"id": id, "features": values}
    event = {"type": "click", "item_id": id, "user_id": others.get("user_id"), "timestamp": others.get("timestamp")}
    assert http.put("/v1/items", content=json.dumps({"items": [record]})).status_code in (200, 422)
    assert http.post("/v1/events", content=json.dumps({"events": [event]})).status_code in (200, 422)
    for body in ({"candidates": [record]}, {"candidates": ["a1"], **others}):
        reply = http.post("/v1/rank", content=json.dumps(body))
        assert reply.status_code == 422 or 0 <= reply.json()["items"][0]["score"] <= 1


def test_requests_over_the_limits_are_refused(http):
    assert http.post("/v1/rank", json={"candidates": list(range(50))}).status_code == 200
    assert http.post("/v1/rank", json={"candidates": list(range(51))}).json()["status"] == 413
    assert http.post("/v1/rank", json={"candidates": [None] * 51}).json()["status"] == 413
    assert http.put("/v1/items", content=iter([b" " * 15_000] * 2)).json()["status"] == 413
    with socket.create_connection(("127.0.0.1", http.base_url.port), timeout=30) as raw:  # no body is ever sent
        raw.sendall(b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: 20001\r\n\r\n")
        assert raw.recv(12) == b"HTTP/1.1 413"


def test_an_item_is_written_read_scored_and_deleted(http):
    id, features = "news/2024?x=é", {"section": "sport", "later": 10**22}
    path, unknown = "/v1/items/news%2F2024%3Fx=é", score(http, id)
    assert http.put("/v1/items", json={"items": [{"id": id, "features": features}]}).json() == {
        "stored": 1,
        "superseded": 0,
    }
    assert score(http, id) == score(http, {"id": "other", "features": features}) != unknown
    http.patch("/v1/items", json={"items": [{"id": id, "features": {"words": 5}}]})
    assert http.put("/v1/items", json={"items": [{"id": id, "updated_at": "2020-01-01"}]}).json()["superseded"] == 1
    assert http.get(path).json()["features"] == features | {"words": 5}
    assert http.delete(path).status_code == 204
    assert (http.get(path).status_code, score(http, id)) == (404, unknown)


def test_clicks_make_a_history_and_a_retry_counts_once(http):
    events = [{"type": "click", "user_id": 77, "item_id": f"a{k}", "request_id": "r", "timestamp": k} for k in (2, 1)]
    events += [{"type": "click", "item_id": "a3", "event_id": 1}]
    events += [{"type": "impression", "user_id": 77, "item_ids": ["a1"], "request_id": "r"}]
    assert http.post("/v1/events", json={"events": events}).json() == {"stored": 4, "duplicates": 0, "ignored": 0}
    assert http.post("/v1/events", json={"events": events}).json() == {"stored": 0, "duplicates": 4, "ignored": 0}
    assert http.get("/v1/users/77").json()["history"] == ["a1", "a2"]
    assert score(http, "a5", user_id="77") == score(http, "a5", user_id=77.0, history=["a1", "a2"])
    assert score(http, "a5") == score(http, "a5", history=[])
    http.delete("/v1/users/77")
    assert http.get("/v1/users/77").status_code == 404


def test_a_batch_with_a_bad_record_stores_nothing(http):
    assert (
        http.put("/v1/users", json={"users": [{"id": "good"}, {"id": "bad", "features": {"age": "x"}}]}).status_code
        == 422
    )
    assert http.get("/v1/users/good").status_code == 404


def test_status_routes_and_openapi(http):
    assert [model["name"] for model in http.get("/v1/models").json()["models"]] == ["din", "main"]
    assert http.get("/healthz").json() == http.get("/readyz").json() == {"status": "ok", "degraded": []}
    assert http.get("/absent").headers["content-type"] == "application/problem+json"
    assert http.get("/docs").status_code == 200
    spec = http.get("/openapi.json")
    referred = {part.split('"')[0] for part in spec.text.split("#/components/schemas/")[1:]}
    assert {"RankRequest", "Ranking", "Events", "Problem"} <= referred <= set(spec.json()["components"]["schemas"])


@pytest.mark.parametrize("digits", [4299, 4300, 4301])
def test_what_is_acknowledged_can_be_read_back(http, digits):
    put = http.put("/v1/items", content=f'{{"items": [{{"id": {digits}, "features": {{"x": -{"9" * digits}}}}}]}}')
    assert (put.status_code, http.get(f"/v1/items/{digits}").status_code) in ((200, 200), (422, 404))


def test_a_clock_that_is_a_little_ahead_blocks_no_later_write(http):
    http.put("/v1/items", json={"items": [{"id": "early", "updated_at": time.time() + 600}]}).raise_for_status()
    assert http.put("/v1/items", json={"items": [{"id": "early"}]}).json()["stored"] == 1
