"""Beyond one machine: S3-compatible storage, and torchrun."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from rankd.bundles.remote import open_models
from rankd.errors import RankdError
from rankd.mirror import Mirror
from tests.loops import CONFIG, Shop
from tests.processes import environment, eventually, free_port, rankd, running, service
from tests.sites import write_site


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """SeaweedFS, with the bucket `rankd`."""
    ports = {
        name: free_port()
        for part in ("master", "volume", "filer", "s3")
        for name in (f"{part}.port", f"{part}.port.grpc")
    }
    keys = {"name": "rankd", "credentials": [{"accessKey": "id", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder := tmp_path / "weed").mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": [keys]}))
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json"]
    command += [
        "-master.volumeSizeLimitMB=64",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    variables = {"ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}", "REGION": "us-east-1"}
    for name, value in (variables | {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.chdir(folder)
    with running(command, ports["s3.port"], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        httpx.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/rankd/", trust_env=False)

        def writable():
            with suppress(RankdError):
                return Mirror(Path("s3://rankd/probe")).put({"a": b"a" * 9999}) is None

        eventually(writable)
        yield process
        process.kill()


def test_a_trainer_and_a_service_share_only_s3_and_the_store(tmp_path, s3, monkeypatch):
    def move(name):
        """To another machine, whose copies start empty."""
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)

    shop = Shop(tmp_path, config=CONFIG + "[retrain]\nkeep_versions = 2")
    shop.settings.models, shop.settings.state, reports = Path("s3://rankd/models"), Path("s3://rankd/state"), []
    for machine in "abc":
        move(machine)
        shop.hour()
        reports += shop.retrain()
    assert [(report["outcome"], report["rows"]) for report in reports] == [("published", 3000)] * 3
    assert open_models(shop.settings.models).versions("main") == [report["version"] for report in reports[1:]]
    Mirror(shop.settings.models).put({"main/20990101T000000.000Z/model.onnx": b"half"})
    move("replica")
    settings = {"models": "s3://rankd/models", "store": shop.settings.store}

    def version(http):
        return http.post("/v1/rank", json={"candidates": [1]}).json()["version"]

    with service(**settings) as http:
        assert version(http) == reports[2]["version"]
        assert http.get("/v1/models").json()["training"]["main"]["periods"] == {"published": 3}
        rankd("models", "rollback", cwd=tmp_path, **settings)
        eventually(lambda: version(http) == reports[1]["version"])
    s3.kill()
    with service(**settings) as http:
        assert version(http) == reports[1]["version"]
    assert "s3://rankd/models is not available" in rankd("models", "list", cwd=tmp_path, check=False, **settings).stderr


def test_two_torchrun_processes_publish_one_model_as_good_as_one_process(site, tmp_path):
    write_site(tmp_path)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "rankd", "train", "--model=din", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment() | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    alone = max(epoch["validation_auc"] for epoch in site.trained["din"].epochs)
    assert max(epoch["validation_auc"] for epoch in json.loads(done.stdout)["epochs"]) == pytest.approx(
        alone, abs=0.015
    )
    assert len(open_models(tmp_path / "models_store").versions("din")) == 1
