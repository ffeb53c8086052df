import pytest
import yaml

from rankd.api.access import AccessControl
from rankd.settings import Settings
from tests.processes import ROOT, rankd, service

ROUTES = {
    "rank": [("POST", "/v1/rank")],
    "write": [("POST", "/v1/events"), ("PUT", "/v1/items"), ("PATCH", "/v1/users"), ("DELETE", "/v1/users/u")],
    "admin": [("GET", "/v1/users/u"), ("GET", "/v1/items/a"), ("GET", "/v1/models")],
}


def test_a_key_opens_the_routes_of_its_scopes_alone(tmp_path, capfd):
    keys = {"key-r": {"rank"}, "key-rw": {"rank", "write"}, "key-all": set(ROUTES)}
    with service(
        models=tmp_path, store=tmp_path / "s.sqlite", api_keys="key-r:rank, key-rw:write+rank,key-all"
    ) as http:
        for scope, (method, path) in ((scope, route) for scope, routes in ROUTES.items() for route in routes):
            for key in ("", "key-", "key-r:rank", *keys):
                status = http.request(method, path, headers={"Authorization": f"Bearer {key}".strip()}).status_code
                assert (status == 401, status == 403) == (key not in keys, key in keys and scope not in keys[key])
        assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200, 200, 401]
        assert http.get("/metrics", headers={"Authorization": "bearer key-r"}).is_success
    assert "key-" not in "".join(capfd.readouterr())


def test_another_address_needs_keys_and_a_bad_setting_is_not_repeated(tmp_path):
    assert "RANKD_API_KEYS" in rankd("serve", "--host", "0.0.0.0", cwd=tmp_path, check=False).stderr
    refusal = rankd("serve", cwd=tmp_path, check=False, api_keys="fine,rank:hush").stderr
    assert ("entry 2" in refusal, "hush" in refusal) == (True, False)


@pytest.mark.parametrize(
    ("headers", "peer", "keyless", "no_auth"),
    [
        ({"host": "localhost:8000"}, "127.0.0.1", True, True),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000", "sec-fetch-site": "same-origin"}, "::1", True, True),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, "127.0.0.1", False, False),
        ({"host": "localhost:8000", "origin": "null"}, "127.0.0.1", False, False),
        ({"host": "localhost:8000", "sec-fetch-site": "cross-site"}, "127.0.0.1", False, False),
        ({"host": "site.example:8000", "user-agent": "Mozilla/5.0"}, "127.0.0.1", False, False),
        ({"host": "site.example", "origin": "http://site.example"}, "127.0.0.1", False, False),
        ({"host": "service:8000"}, "127.0.0.1", False, True),
        ({"host": "localhost:8000"}, "192.0.2.1", False, True),
    ],
)
def test_without_keys_pages_of_other_sites_and_other_machines_are_refused(headers, peer, keyless, no_auth):
    scope = {
        "path": "/v1/events",
        "client": (peer, 1),
        "headers": [(k.encode(), v.encode()) for k, v in headers.items()],
    }
    assert [AccessControl(Settings(no_auth=flag)).refusal(scope) is None for flag in (False, True)] == [
        keyless,
        no_auth,
    ]


def test_ids_and_names_stay_inside_their_keys_and_folders(models, new_store, tmp_path):
    with service(models=models, store=new_store()) as http:
        users = ["u", "{items}:meta", "x:click:u", "../u", "*", "%1"]
        events = [{"type": kind, "user_id": user, "item_id": user} for user in users for kind in ("click", "x:y")]
        http.post("/v1/events", json={"events": events}).raise_for_status()
        for user in users:
            found = http.get("/v1/users/" + "".join(f"%{byte:02X}" for byte in user.encode())).json()
            assert (found["history"], found["events"]) == ([user], {"x:y": [user]})
        assert http.post("/v1/rank", json={"candidates": [1], "model": "../models_store/main"}).status_code == 422
    for arguments in (["rollback", "../models_store/main"], ["pin", "main", "../main"], ["split", "../x=1"]):
        assert rankd("models", *arguments, cwd=tmp_path, check=False).returncode == 1


def test_compose_publishes_on_loopback_alone_and_not_redis():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert {port.split(":")[0] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert "ports" not in services["redis"]
