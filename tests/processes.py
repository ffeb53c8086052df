"""Real servers for the tests, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[1]
# Tests share their cores with each other. Those of overload and outages pass None, for the defaults.
PATIENT = {"store_timeout_ms": 2000, "queue_ms": 5000}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    """The condition's first true result. The limit only ends a hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def environment(**settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RANKD_")}
    settings = PATIENT | settings
    return env | {f"RANKD_{name.upper()}": str(value) for name, value in settings.items() if value is not None}


@contextmanager
def running(command, port, **options):
    if not shutil.which(command[0]):
        pytest.fail(f"{command[0]} is not installed; `make test` installs it.")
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
        process.wait(30)


def redis_server(port, folder):
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    return running(command, port, stdout=subprocess.DEVNULL)


@contextmanager
def service(workers=1, **settings):
    """`rankd serve`, and a client for it. With several workers, each request takes a new connection."""
    port = free_port()
    command = [sys.executable, "-m", "rankd", "serve", "--port", port, "--workers", workers]
    headers = {"Connection": "close"} if workers > 1 else {}
    with (
        running(command, port, env=environment(**settings)) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False) as client,
    ):
        client.pid = process.pid
        yield client


def rankd(*arguments, cwd, check=True, **settings):
    command = [sys.executable, "-m", "rankd", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(**settings), capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def metric(client, name):
    """The sum of the series that start with `name`."""
    return sum(float(line.split()[-1]) for line in client.get("/metrics").text.splitlines() if line.startswith(name))
