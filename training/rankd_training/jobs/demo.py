"""`rankd demo`: run the whole loop on a simulated news site."""

import os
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
from rankd.clock import HOUR, read_clock, system_clock
from rankd.errors import RankdError
from rankd.settings import Settings, read_settings
from rankd_training.config import Config
from rankd_training.demo.folder import SPEED, DemoFolder
from rankd_training.demo.visitors import Visitors, example_request
from rankd_training.jobs.retrain import keep_retraining
from rankd_training.jobs.train import train
from rankd_training.progress import Progress

ShowReport = Callable[[dict[str, Any]], None]


class DemoOutput(NamedTuple):
    """The functions that show the demo's progress to the user."""

    training: ShowReport  # the first training, on the site's log
    line: Callable[[str], None]
    hour: ShowReport  # the visitors' click rates, after each hour
    period: ShowReport  # each run of the retraining loop


def write_site(folder: Path) -> Path:
    """Write the site's files and its clock, for `--files-only`. Return the path of its rankd.toml."""
    demo = DemoFolder(folder)
    demo.write_site()
    return demo.config


def visit(folder: Path, url: str, show: ShowReport, stop: threading.Event | None = None) -> None:
    """Send the site's readers to the service at `url` until `stop` is set, and show a report after each hour."""
    demo = DemoFolder(folder)
    with httpx.Client(base_url=url, trust_env=False) as http:
        for hour in Visitors(demo.site(), http, read_clock(demo.clock)).hours(stop or threading.Event()):
            show(hour)


def run(folder: Path, host: str, port: int, progress: Progress, screen: DemoOutput, *, no_auth: bool = False) -> None:
    """Train on the site's log, and then serve, visit and retrain until the process is stopped."""
    os.environ.update(RANKD_API_KEYS="", RANKD_NO_AUTH=str(no_auth))
    AccessControl(Settings()).check_address(host)
    check_port(host, port)
    demo = DemoFolder(folder)
    demo.write_site()
    config = Config(demo.config)
    os.environ.update(demo.environment())
    settings = read_settings(config.path)
    screen.training(train(config, settings, progress=progress, clock=system_clock))
    demo.restart_clock()  # it has run hours ahead during training
    torch.set_num_threads(1)  # the service needs a core too
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    stop = threading.Event()
    visitors = threading.Thread(target=visit, args=(folder, url, screen.hour, stop))
    options = ["--config", str(config.path), "--host", host, "--port", str(port)]
    with subprocess.Popen([sys.executable, "-m", "rankd", "serve", *options]) as service:
        try:
            example = example_request(demo.site(), url)
            screen.line(f"\nAn hour now takes {3600 // SPEED} s. Try, in another terminal:\n\n{example}\n")
            visitors.start()
            for report in keep_retraining(config, settings, HOUR, "main", progress):
                if service.poll() is not None:
                    raise RankdError("The service has stopped.")
                if report["end"] or report["outcome"] == "failed":
                    screen.period(report)
        finally:
            stop.set()
            service.terminate()
