"""The services that rankd is measured against. All of them run Torch-RecHub's ONNX export of the same network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import HERE, SERVICE_CORE, run, server
from benchmarks.workload import REFERENCE, VALUES

TRITON = Path(".tools/triton")  # an environment with nvidia-pytriton, which needs an older Python and numpy
TRITON_CONFIG = """backend: "python"
input [{name: "user" data_type: TYPE_INT64 dims: [-1]}, {name: "items" data_type: TYPE_INT64 dims: [8, -1]}]
output [{name: "scores" data_type: TYPE_FP32 dims: [-1]}]
instance_group [{kind: KIND_CPU}]
"""


def graphs(folder):
    """Return the folder of the peers' ONNX graphs, and export them if they are not there yet."""
    if not (folder / "baseline/autoint.int8.onnx").exists():
        for script in ("build.py", "others.py"):
            run(sys.executable, HERE / "baseline" / script, folder / "baseline")
    return folder / "baseline"


def baseline(graph, store):
    """Start the hand-written FastAPI service of benchmarks/baseline/."""
    uvicorn = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", HERE / "baseline", "--loop", "uvloop"]
    uvicorn += ["--http", "httptools", "--log-level", "warning", "--no-access-log"]
    return server(SERVICE_CORE, *uvicorn, MODEL=graph, REDIS_URL=store)


def for_baseline(request):
    """Convert a rankd request into the baseline's format."""
    return {"user": request["user_id"], "items": request["candidates"], "context": request["context"]}


def triton(graph, scratch):
    """Start the Triton server itself, without pytriton's proxy, on loopback and with HTTP only."""
    (packages,) = TRITON.resolve().glob("lib/*/site-packages")
    ask = "import sysconfig as s; print(s.get_python_version()); print(s.get_config_var('LIBDIR'))"
    version, python_libraries = subprocess.check_output([TRITON / "bin/python", "-c", ask], text=True).splitlines()
    home, model = packages / "pytriton/tritonserver", scratch / "triton/ranker"
    (model / "1").mkdir(parents=True, exist_ok=True)
    (model / "config.pbtxt").write_text(TRITON_CONFIG)
    shutil.copy(HERE / "baseline/triton.py", model / "1/model.py")
    shutil.copy(
        home / f"python_backend_stubs/{version}/triton_python_backend_stub",
        home / "backends/python",
    )
    command = [home / "bin/tritonserver", "--model-repository", model.parent, "--backend-directory", home / "backends"]
    command += ["--http-address=127.0.0.1", "--http-thread-count=1", "--allow-grpc=false", "--allow-metrics=false"]
    libraries = f"{packages / 'nvidia_pytriton.libs'}:{python_libraries}"
    env = {"MODEL": graph, "LD_LIBRARY_PATH": libraries, "PATH": f"{TRITON.resolve() / 'bin'}:{os.environ['PATH']}"}
    return server(SERVICE_CORE, *command, "--log-info=false", "--log-warning=false", option="--http-port", **env)


def for_triton(requests, table):
    """Convert rankd requests into Triton's binary tensors. `table` holds each item's embedding row numbers."""
    random = np.random.default_rng(0)
    for request in requests:
        history = table[random.integers(1, len(table), REFERENCE.history), :2].T
        tensors = {"user": np.append(random.integers(1, VALUES + 1, REFERENCE.user_fields), history)}
        tensors["items"] = table[[int(id[4:]) for id in request["candidates"]]].T
        inputs = [
            {"name": name, "shape": x.shape, "datatype": "INT64", "parameters": {"binary_data_size": x.nbytes}}
            for name, x in tensors.items()
        ]
        head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        yield head + b"".join(x.tobytes() for x in tensors.values()), {"Inference-Header-Content-Length": len(head)}
