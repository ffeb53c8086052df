"""What the speed benchmarks share: processes on their own cores, wrk, prepared folders and Markdown tables.

They need Linux, two cores, redis-server and wrk. What is measured runs on the first core, Redis and wrk on the second.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

HERE = Path(__file__).parent
SERVICE_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
CONNECTIONS = 8
RANKD = [sys.executable, "-m", "rankd"]
FACTS = {"created_at": 0, "probabilities": True, "metrics": {}}  # for a manifest
ONE_THREAD = {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--folder", type=Path, default=Path(".tools/bench"), help="for data and models, which are kept")
    return found


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _start(command, core, env, **options):
    arguments = ["taskset", "-c", core, *command]
    return psutil.Popen(list(map(str, arguments)), env=os.environ | {k: str(v) for k, v in env.items()}, **options)


def run(*command, **env):
    """On the first core. Returns the output, the seconds and the peak megabytes."""
    start, process = time.perf_counter(), _start(command, SERVICE_CORE, ONE_THREAD | env, stdout=subprocess.PIPE)
    output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return output, time.perf_counter() - start, usage.ru_maxrss // 1000


def family(process):
    return [process, *process.children(recursive=True)]


@contextmanager
def server(core, *command, option="--port", **env):
    """Starts the command on a free port, and yields its process and its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process, deadline = _start([*command, option, port], core, env, stdout=subprocess.DEVNULL), time.monotonic() + 60
    try:
        while not _listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Did not start: {command}")
            time.sleep(0.02)
        yield process, f"127.0.0.1:{port}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in family(process):
                member.resume()
            process.terminate()
        process.wait(60)


def _listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def empty_redis():
    """Yields its URL, and a scratch folder."""
    with TemporaryDirectory() as scratch:
        command = "redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", scratch
        with server(LOAD_CORE, *command) as (_, address):
            yield f"redis://{address}", Path(scratch)


def serving(models, store, *options, core=SERVICE_CORE, **env):
    return server(core, *RANKD, "serve", *options, RANKD_MODELS=models, RANKD_STORE=store, **env)


def files_of(workload, root):
    if not ((folder := root.resolve() / "-".join(map(str, vars(workload).values()))) / "counting.toml").exists():
        workload.write_files(folder)
    return folder


def trained(folder, model, config="rankd"):
    """A models store that holds just this one."""
    if not (models := folder / f"{config}-{model}").exists():
        env = {"RANKD_MODELS": models, "RANKD_STATE": folder / f"{config}-state"}
        run(*RANKD, "train", "--no-load", "--config", folder / f"{config}.toml", "--model", model, **env)
    return models


def trainer_of(config, state, model):
    """From its checkpoint, on one thread; with the log's last groups."""
    import torch

    from rankd_training.config import Config
    from rankd_training.io.data_files import read_log
    from rankd_training.online.checkpoint import Checkpoint
    from rankd_training.samples.dataset import build_samples
    from rankd_training.samples.file_source import FileSource

    torch.set_num_threads(1)
    trainer = Checkpoint(state, config := Config(config), model).load()[0].trainer
    trainer.use(samples := build_samples(FileSource(read_log(config)), trainer.schema, 0))
    return trainer, np.arange(len(samples))[-2000:]


def write_requests(file, path, bodies):
    """For wrk. A body is JSON, or bytes with their headers."""
    with file.open("wb") as out:
        for body in bodies:
            content, headers = body if isinstance(body, tuple) else (json.dumps(body).encode(), {})
            headers = {"Host": "localhost", "Content-Length": len(content)} | headers
            head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            out.write(b"%9d%s\r\n%s" % (len(head) + 2 + len(content), head.encode(), content))
    return file


def wrk(address, requests, seconds, connections=CONNECTIONS, *, pause_ms=0, first=0):
    """Requests a second, and latencies in milliseconds. A connection waits about `pause_ms` before each request."""
    command = ["taskset", "-c", LOAD_CORE, "wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s"]
    command += ["-s", HERE / "post.lua", f"http://{address}", "--", requests, pause_ms, first]
    result = json.loads(subprocess.check_output(list(map(str, command)), text=True).splitlines()[-1])
    if result["errors"]:
        sys.exit(f"{requests}: {result['errors']} requests failed.")
    return result


def get(address, path, body=None):
    with urllib.request.urlopen(f"http://{address}{path}", body and json.dumps(body).encode()) as reply:
        return reply.read().decode()


def ask_for_every_item(address, items):
    """The peers start with all items in their memory. rankd has them there once each has been asked for."""
    for first in range(1, items + 1, 5000):
        get(address, "/v1/rank", {"candidates": [f"item{k}" for k in range(first, first + 5000)], "top_k": 1})


def metric(address, name):
    return sum(map(float, re.findall(rf"^{re.escape(name)}\S* (\S+)$", get(address, "/metrics"), re.MULTILINE)))


def check_whole(address):
    """A degraded answer is quick, and must not pass for a real one."""
    if metric(address, "rankd_degraded_total"):
        sys.exit("rankd gave degraded answers.")


class Turns(dict):
    """Processes and their addresses by name. One runs at a time: an idle service still polls."""

    def only(self, name):
        for other, (process, _) in self.items():
            for member in family(process):
                member.resume() if other == name else member.suspend()
        time.sleep(0.05)
        return self[name][1]

    def wrk(self, name, *arguments, **options):
        self.calls = getattr(self, "calls", 0) + 1  # each turn starts at other requests
        found = wrk(self.only(name), *arguments, **{"first": self.calls * 613} | options)
        time.sleep(min(1, 0.02 + CONNECTIONS / max(1, found["rps"])))  # for the requests that were under way
        return found


def run_parts(description, *parts):
    """Each takes the folder, the URL of an empty Redis, and a scratch folder."""
    options, named = parser(description), {part.__name__: part for part in parts}
    options.add_argument("--only", nargs="+", choices=named, default=list(named))
    for name in (options := options.parse_args()).only:
        with empty_redis() as (redis, scratch):
            named[name](options.folder, redis, scratch)
        print()
