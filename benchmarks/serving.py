"""Requests a second of rankd and of the hand-written service in baseline/, taking turns on one core.

Needs Linux, two cores, redis-server and wrk. The service runs on the first core, Redis and wrk on the second.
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
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import workload

HERE = Path(__file__).parent
SERVICE_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
CONNECTIONS, BODIES = 8, 3000
RANKD = [sys.executable, "-m", "rankd"]
VARIANTS = {
    "rankd": {},
    "rankd float32": {"RANKD_PRECISION": "float32"},
    "rankd, no item cache": {"RANKD_ITEM_CACHE_MB": "0.001"},
    "rankd with counters": {},
    "rankd, no records": {},
}
# The service has no such setting. This is only to show what the records of rankings cost.
UNRECORDED = "import rankd.ranking.recorder as r, rankd.cli.main as m; r.Recorder.add = lambda *_: None; m.main()"


def run(*command, **env):
    subprocess.run(list(map(str, command)), env=os.environ | env, check=True, stdout=sys.stderr)


@contextmanager
def server(core, *command, **env):
    """Starts the command with `--port`, and yields its process and port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["taskset", "-c", core, *command, "--port", port]
    process = psutil.Popen(list(map(str, arguments)), env=os.environ | env, stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 60
        while not listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Did not start: {command}")
            time.sleep(0.05)
        yield process, port
    finally:
        if process.poll() is None:
            process.resume()
            process.terminate()
        process.wait(30)


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wrk(url, bodies, connections, seconds):
    command = ["taskset", "-c", LOAD_CORE, "wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s"]
    command += ["-s", HERE / "post.lua", url, "--", bodies]
    result = json.loads(subprocess.check_output(list(map(str, command)), text=True).splitlines()[-1])
    if result["errors"]:
        sys.exit(f"{url}: {result['errors']} requests failed.")
    return result


def prepare(folder):
    """What is already in the folder is kept."""
    if not (folder / "rankd.toml").exists():
        workload.write_files(folder)
    if not (folder / "baseline").exists():
        run(sys.executable, HERE / "baseline/build.py", folder / "baseline")
    for model in ("fibinet", "din"):
        for config in ("rankd", "counting"):
            if not (models := folder / f"{config}-{model}").exists():
                env = {"RANKD_MODELS": str(models), "RANKD_STATE": str(folder / f"{config}-state")}
                run(*RANKD, "train", "--config", folder / f"{config}.toml", "--model", model, **env)


@contextmanager
def stage(kept):
    """Yields the prepared folder, a scratch folder, and the URL of an empty Redis."""
    with TemporaryDirectory() as scratch:
        (folder := kept or Path(scratch)).mkdir(parents=True, exist_ok=True)
        prepare(folder)
        with server(LOAD_CORE, "redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", scratch) as (_, port):
            yield folder, Path(scratch), f"redis://127.0.0.1:{port}"


def contest(folder, model, store, options):
    with ExitStack() as stack:
        uvicorn = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", HERE / "baseline", "--loop", "uvloop"]
        uvicorn += ["--http", "httptools", "--log-level", "warning", "--no-access-log"]
        onnx = str(folder / f"baseline/{model}.onnx")
        services = {"baseline": stack.enter_context(server(SERVICE_CORE, *uvicorn, MODEL=onnx, REDIS_URL=store))}
        for name, env in VARIANTS.items():
            models = folder / f"{'counting' if 'counters' in name else 'rankd'}-{model}"
            env = env | {"RANKD_STORE": store, "RANKD_MODELS": str(models)}
            command = [sys.executable, "-c", UNRECORDED] if "records" in name else RANKD
            services[name] = stack.enter_context(server(SERVICE_CORE, *command, "serve", **env))

        def turn(name, connections, seconds):
            for other, (process, _) in services.items():  # an idle rankd still polls, and must not slow the others
                process.resume() if other == name else process.suspend()
            path, bodies = ("/rank", "baseline.jsonl") if name == "baseline" else ("/v1/rank", "rankd.jsonl")
            result = wrk(f"http://127.0.0.1:{services[name][1]}{path}", folder / bodies, connections, seconds)
            time.sleep(0.2)  # for the requests that were under way
            return result

        for name, (_, port) in services.items():
            if name != "baseline" and "no item cache" not in name:
                ask_for_every_item(port)
        for candidates in sorted(options.candidates, reverse=True):
            workload.write_bodies(folder / "baseline.jsonl", candidates, BODIES, model=None)
            workload.write_bodies(folder / "rankd.jsonl", candidates, BODIES, model=model)
            for name in services:
                turn(name, CONNECTIONS, 1)
            rounds = [
                {name: turn(name, CONNECTIONS, options.seconds) for name in services} for _ in range(options.rounds)
            ]
            for name, (process, port) in services.items():
                alone = turn(name, 1, 1)
                yield {
                    "model": model,
                    "candidates": candidates,
                    "service": name,
                    "precision": "float32" if name == "baseline" else checked_precision(port),
                    "requests/s": round(median(found[name]["rps"] for found in rounds)),
                    "ratio": round(median(found[name]["rps"] / found["baseline"]["rps"] for found in rounds), 2),
                    "p50 ms alone": alone["p50"],
                    "MB": process.memory_info().rss // 10**6,
                }


def ask_for_every_item(port):
    """The baseline starts with all items in its memory. rankd has them there once each has been asked for."""
    for first in range(1, workload.ITEMS + 1, 5000):
        body = json.dumps({"candidates": [f"item{k}" for k in range(first, first + 5000)], "top_k": 1})
        urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/rank", body.encode()).close()


def checked_precision(port):
    """A degraded answer is quick, and must not pass for a real one."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        if re.search(rb"^rankd_degraded_total.* [1-9]", reply.read(), re.MULTILINE):
            sys.exit("rankd gave degraded answers.")
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models") as reply:
        return json.load(reply)["models"][0]["precision"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the data and the trained models here between runs")
    parser.add_argument("--models", nargs="+", default=["fibinet", "din"])
    parser.add_argument("--candidates", nargs="+", type=int, default=[20, 100, 500])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    with stage(options.folder) as (folder, _, store):
        workload.fill_baseline(folder, store)
        run(*RANKD, "load", "--config", folder / "counting.toml", RANKD_STORE=store)
        rows = [row for model in options.models for row in contest(folder, model, store, options)]
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
