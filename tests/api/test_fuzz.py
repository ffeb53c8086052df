import subprocess
import sys
from pathlib import Path

from tests.processes import metric, service


def test_schemathesis_finds_no_server_error(models, tmp_path):
    with service(models=models, store=tmp_path / "store.sqlite") as http:
        command = [Path(sys.executable).with_name("schemathesis"), "run", str(http.base_url.join("/openapi.json"))]
        command += ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=25", "--seed=0"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        assert metric(http, 'rankd_requests_total{route="/v1/rank",status="200"}') > 0
