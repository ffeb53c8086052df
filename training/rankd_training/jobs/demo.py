"""`rankd demo`: the whole loop on a simulated news site."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import torch

from rankd.api.access import AccessControl
from rankd.api.server import check_port
from rankd.clock import HOUR, read_clock, system_clock, write_clock
from rankd.errors import RankdError
from rankd.settings import Settings, read_settings
from rankd_training.config import Config
from rankd_training.demo.simulator import NewsSite
from rankd_training.demo.visitors import Visitors
from rankd_training.jobs.retrain import keep_retraining
from rankd_training.jobs.train import train
from rankd_training.progress import Progress

SPEED = 240  # an hour takes 15 seconds
_MARKER = ".rankd-demo"  # it holds the end of the site's log

Show = Callable[[dict[str, Any]], None]


class Screen(NamedTuple):
    training: Show
    line: Callable[[str], None]
    hour: Show
    period: Show


def write_site(folder: Path) -> Path:
    """Returns its rankd.toml."""
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise RankdError(f"{folder} holds files that are not the demo's; choose another folder with --folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).write_text(str(end := system_clock()))
    for stale in (".rankd", "models_store"):  # an earlier demo ran on another clock
        if (folder / stale).exists():
            shutil.rmtree(folder / stale)
    NewsSite(end).write(folder)
    write_clock(folder / "clock.json", SPEED)
    return folder / "rankd.toml"


def visit(folder: Path, url: str, show: Show, stop: threading.Event | None = None) -> None:
    with httpx.Client(base_url=url, trust_env=False) as http:
        for hour in Visitors(_site(folder), http, read_clock(folder / "clock.json")).hours(stop or threading.Event()):
            show(hour)


def run(folder: Path, host: str, port: int, progress: Progress, screen: Screen, *, no_auth: bool = False) -> None:
    """Train on the site's log; then serve, visit and retrain until it is stopped."""
    os.environ.update(RANKD_API_KEYS="", RANKD_NO_AUTH=str(no_auth))
    AccessControl(Settings()).check_address(host)
    check_port(host, port)
    config, url = Config(write_site(folder)), f"http://{f'[{host}]' if ':' in host else host}:{port}"
    places = {"models": "models_store", "store": ".rankd/store.sqlite", "state": ".rankd", "clock": "clock.json"}
    os.environ.update({f"RANKD_{name.upper()}": str(folder.resolve() / place) for name, place in places.items()})
    settings, stop = read_settings(config.path), threading.Event()
    screen.training(train(config, settings, progress=progress, clock=system_clock))
    write_clock(folder / "clock.json", SPEED)
    torch.set_num_threads(1)  # the service needs a core too
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    visitors = threading.Thread(target=visit, args=(folder, url, screen.hour, stop))
    command = [
        sys.executable,
        "-m",
        "rankd",
        "serve",
        "--config",
        str(config.path),
        "--host",
        host,
        "--port",
        str(port),
    ]
    with subprocess.Popen(command) as service:
        try:
            screen.line(f"\nAn hour now takes {3600 // SPEED} s. Try, in another terminal:\n\n{_curl(folder, url)}\n")
            visitors.start()
            for report in keep_retraining(config, settings, HOUR, "main", progress):
                if service.poll() is not None:
                    raise RankdError("The service has stopped.")
                if report["end"] or report["outcome"] == "failed":
                    screen.period(report)
        finally:
            stop.set()
            service.terminate()


def _site(folder: Path) -> NewsSite:
    try:
        return NewsSite(int((folder / _MARKER).read_text()))
    except OSError, ValueError:
        raise RankdError(f"{folder} holds no site; write one with `rankd demo --files-only`.") from None


def _curl(folder: Path, url: str) -> str:
    site = _site(folder)
    newest = [f"a{k}" for k in site.live(site.end)[-6:]]
    unseen = {"id": "just-in", "features": {"section": "sport", "title": "Exclusive: derby coach"}}
    request = {"user_id": "u7", "context": {"device": "phone"}, "top_k": 5, "candidates": [*newest, unseen]}
    options = "-s --retry 5 --retry-connrefused -H 'Content-Type: application/json'"
    return f"curl {options} {url}/v1/rank -d {shlex.quote(json.dumps(request))}"
