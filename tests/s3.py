"""A real S3-compatible server on loopback. Import the fixture to use it."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from rankd.errors import RankdError
from rankd.mirror import S3Mirror
from tests.processes import eventually, free_port, running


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
                return S3Mirror(Path("s3://rankd/probe")).put({"a": b"a" * 9999}) is None

        eventually(writable)
        yield process
        process.kill()
