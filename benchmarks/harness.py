"""What the speed benchmarks share: processes pinned to cores, the load generator wrk, cached data and table output.

They need Linux, two cores, redis-server and wrk. The measured process runs on the first core, and Redis and wrk run on
the second. Run a benchmark from the repository's root, as `python -m benchmarks.serving`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from tests.processes import RANKD, free_port, redis_command, running, sum_series

HERE = Path(__file__).parent
SERVICE_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
CONNECTIONS = 8
MANIFEST_FIELDS = {"created_at": 0, "probabilities": True, "metrics": {}}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}


def parser(description):
    """Return an argument parser that has the `--folder` option."""
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--folder", type=Path, default=Path(".tools/bench"), help="where data and models are kept")
    return found


def line(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _pinned(cores, command):
    return ["taskset", "-c", str(cores), *map(str, command)]


def _environment(variables):
    """Add to this process's environment. Unlike in the tests, rankd keeps its default timeouts."""
    return os.environ | {name: str(value) for name, value in variables.items()}


def run(*command, **env):
    """Run a command on the first core with one thread, and return its output, its seconds and its peak megabytes."""
    start = time.perf_counter()
    process = psutil.Popen(_pinned(SERVICE_CORE, command), env=_environment(ONE_THREAD | env), stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return output, time.perf_counter() - start, usage.ru_maxrss // 1000


def process_tree(process):
    return [process, *process.children(recursive=True)]


@contextmanager
def server(core, *command, option="--port", **env):
    """Start a server on the given cores and a free port, and yield its process and its address."""
    port = free_port()
    pinned = _pinned(core, [*command, option, port])
    with running(pinned, port, env=_environment(env), stdout=subprocess.DEVNULL) as started:
        process = psutil.Process(started.pid)
        try:
            yield process, f"127.0.0.1:{port}"
        finally:
            with suppress(psutil.NoSuchProcess):  # a process that `Contestants` has suspended could not stop
                for member in process_tree(process):
                    member.resume()


@contextmanager
def empty_redis():
    """Start a Redis on the second core, and yield its URL and a scratch folder."""
    with TemporaryDirectory() as scratch, server(LOAD_CORE, *redis_command(scratch)) as (_, address):
        yield f"redis://{address}", Path(scratch)


def serving(models, store, *options, core=SERVICE_CORE, **env):
    """Start `rankd serve` as a `server`."""
    return server(core, *RANKD, "serve", *options, RANKD_MODELS=models, RANKD_STORE=store, **env)


def workload_folder(workload, root):
    """Return the folder that holds a workload's files, and write them if they are not there yet."""
    folder = root.resolve() / "-".join(map(str, vars(workload).values()))
    if not (folder / "counting.toml").exists():
        workload.write_files(folder)
    return folder


def trained(folder, model, config="rankd"):
    """Return a model registry that holds only this model, and train the model if it is not there yet."""
    if not (models := folder / f"{config}-{model}").exists():
        env = {"RANKD_MODELS": models, "RANKD_STATE": folder / f"{config}-state"}
        run(*RANKD, "train", "--no-load", "--config", folder / f"{config}.toml", "--model", model, **env)
    return models


def load_trainer(config, state, model):
    """Load a model's trainer from its checkpoint. Return it with the indices of the log's last 2,000 groups."""
    import torch

    from rankd_training.config import Config
    from rankd_training.online.checkpoint import Checkpoint
    from rankd_training.samples.data_files import read_log
    from rankd_training.samples.dataset import build_samples
    from rankd_training.samples.file_source import FileSource

    torch.set_num_threads(1)
    config = Config(config)
    trainer = Checkpoint(state, config, model).load()[0].trainer
    samples = build_samples(FileSource(read_log(config)), trainer.schema, 0)
    trainer.use(samples)
    return trainer, np.arange(len(samples))[-2000:]


def write_requests(file, path, bodies):
    """Write HTTP requests in the format that post.lua reads. A body is JSON, or a pair of bytes and headers."""
    with file.open("wb") as out:
        for body in bodies:
            content, headers = body if isinstance(body, tuple) else (json.dumps(body).encode(), {})
            headers = {"Host": "localhost", "Content-Length": len(content)} | headers
            head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            out.write(b"%9d%s\r\n%s" % (len(head) + 2 + len(content), head.encode(), content))
    return file


def wrk(address, requests, seconds, connections=CONNECTIONS, *, pause_ms=0, first=0):
    """Send the requests of a file, and return the requests a second and the latencies in milliseconds.

    Each connection waits about `pause_ms` before each request. `first` is the index of the request to start at.
    """
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s"]
    command += ["-s", HERE / "post.lua", f"http://{address}", "--", requests, pause_ms, first]
    result = json.loads(subprocess.check_output(_pinned(LOAD_CORE, command), text=True).splitlines()[-1])
    if result["errors"]:
        sys.exit(f"{requests}: {result['errors']} requests failed.")
    return result


def get(address, path, body=None):
    """Return the text of the reply to a GET, or to a POST if there is a body."""
    with urllib.request.urlopen(f"http://{address}{path}", body and json.dumps(body).encode()) as reply:
        return reply.read().decode()


def warm_item_cache(address, items):
    """Rank every item once, so that rankd has them all in memory. The peers start with them there."""
    for first in range(1, items + 1, 5000):
        get(address, "/v1/rank", {"candidates": [f"item{k}" for k in range(first, first + 5000)], "top_k": 1})


def metric(address, name):
    return sum_series(get(address, "/metrics"), name)


def check_not_degraded(address):
    """Stop the benchmark if rankd gave a degraded answer. Those are quick, and must not count as real ones."""
    if metric(address, "rankd_degraded_total"):
        sys.exit("rankd gave degraded answers.")


class Contestants(dict):
    """The services under comparison, as a (process, address) pair for each name.

    They share a core and take turns. All but one are suspended, because even an idle service polls.
    """

    turns = 0

    def only(self, name):
        """Suspend all services but this one, and return its address."""
        for other, (process, _) in self.items():
            for member in process_tree(process):
                member.resume() if other == name else member.suspend()
        time.sleep(0.05)
        return self[name][1]

    def wrk(self, name, *arguments, **options):
        """Give this service a turn under wrk's load."""
        self.turns += 1  # each turn starts at a different request in the file
        found = wrk(self.only(name), *arguments, **{"first": self.turns * 613} | options)
        time.sleep(min(1, 0.02 + CONNECTIONS / max(1, found["rps"])))  # let the requests in flight finish
        return found


def run_parts(description, *parts):
    """Run the parts that `--only` selects. Each receives the data folder, a new Redis's URL and a scratch folder."""
    named = {part.__name__: part for part in parts}
    arguments = parser(description)
    arguments.add_argument("--only", nargs="+", choices=named, default=list(named))
    options = arguments.parse_args()
    for name in options.only:
        with empty_redis() as (redis, scratch):
            named[name](options.folder, redis, scratch)
        print()
