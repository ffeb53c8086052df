"""Starting real servers on loopback, for the tests and the benchmarks."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
RANKD = [sys.executable, "-m", "rankd"]
# Tests share their cores with each other, so they get long timeouts. Tests of overload and outages pass None for these
# settings, to get the defaults.
PATIENT = {"store_timeout_ms": 2000, "queue_ms": 5000}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    """Poll the condition and return its first true result. The time limit is only there to end a hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def environment(**settings):
    """Return this process's environment with its RANKD_* variables replaced by these settings and PATIENT."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("RANKD_")}
    settings = PATIENT | settings
    return env | {f"RANKD_{name.upper()}": str(value) for name, value in settings.items() if value is not None}


@contextmanager
def running(command, port, **options):
    """Start a server, yield its process once it listens on the port, and stop it afterwards."""
    assert shutil.which(command[0]), f"{command[0]} is not installed; `make test` installs it."
    process = subprocess.Popen(list(map(str, command)), **options)

    def listening():
        assert process.poll() is None, f"{command} stopped"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listening, 120)
        yield process
    finally:
        process.terminate()
        process.wait(60)


def redis_command(folder):
    """Return the command for a Redis without snapshots. The caller adds `--port` and any other option."""
    return ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", folder]


def redis_server(port, folder):
    return running([*redis_command(folder), "--port", port], port, stdout=subprocess.DEVNULL)


@contextmanager
def service(workers=1, **settings):
    """Run `rankd serve` and yield an HTTP client for it. With several workers, each request opens a new connection."""
    port = free_port()
    command = [*RANKD, "serve", "--port", port, "--workers", workers]
    headers = {"Connection": "close"} if workers > 1 else {}
    with (
        running(command, port, env=environment(**settings)) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False) as client,
    ):
        client.pid = process.pid
        yield client


def rankd(*arguments, cwd, check=True, **settings):
    """Run a rankd command to its end. It must print no traceback, and with `check` it must succeed."""
    command = [*RANKD, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(**settings), capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def sum_series(exposition, name):
    """Sum the series that start with `name` in the text of a Prometheus endpoint."""
    return sum(float(line.split()[-1]) for line in exposition.splitlines() if line.startswith(name))


def metric(client, name):
    """Sum the service's series that start with `name`."""
    return sum_series(client.get("/metrics").text, name)
