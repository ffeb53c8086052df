"""The docs' commands run, and the references name everything."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from prometheus_client import REGISTRY
from typer.main import get_command

from rankd.api.app import create_app
from rankd.cli.main import app
from rankd.settings import Settings
from rankd_training import config
from rankd_training.models import NETWORKS
from tests.processes import ROOT, environment, free_port, service

MANUAL = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def write_movies(folder):
    """Invented ratings, laid out as MovieLens has them."""
    random, rows = np.random.default_rng(0), 1500
    ratings = {"userId": random.integers(1, 30, rows), "movieId": (movie := random.integers(1, 60, rows))}
    ratings |= {"rating": random.integers(2, 9, rows) / 2 + movie % 2, "timestamp": 10**9 + np.arange(rows) * 99}
    movies = [(k, f"Film {k}, The (1995)", ["Comedy|Drama", "Horror", "Drama|War"][k % 3]) for k in range(1, 60)]
    folder.mkdir()
    pl.DataFrame(ratings).write_csv(folder / "ratings.csv")
    pl.DataFrame(movies, ["movieId", "title", "genres"], orient="row").write_csv(folder / "movies.csv")


def test_the_tutorial_goes_from_files_to_an_answer(tmp_path):
    write_movies(tmp_path / "ml-latest-small")
    port, env = free_port(), environment()
    script = "".join(blocks("docs/tutorial.md", "sh")).replace("8000", str(port))
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    with (tmp_path / "output").open("w") as output:
        shell = subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, env=env, stdout=output, process_group=0)
        status = shell.wait()
    os.killpg(shell.pid, signal.SIGTERM)
    text = (tmp_path / "output").read_text()
    assert (status, text.count('"degraded":[]'), '"status":"known"' in text, '"stored":2' in text) == (0, 2, True, True)


def test_the_backend_guides_code_runs(models, tmp_path, monkeypatch):
    with service(models=models, store=tmp_path / "store.sqlite") as http:
        monkeypatch.setenv("RANKD_URL", str(http.base_url))
        exec("".join(blocks("docs/backend.md", "python")), names := {})
        assert http.get("/v1/users/u7").json()["history"] == names["shown"][:1]
        names["client"].close()


def commands(command, name="rankd"):
    yield from (option for parameter in command.params for option in parameter.opts if option.startswith("--"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, word)
    yield name


SECTIONS = (
    config.DataConfig,
    config.FeatureConfig,
    config.HistoryConfig,
    config.LabelConfig,
    config.RetrainConfig,
    *(n.Config for n in NETWORKS.values()),
)
NAMES = {
    "settings": lambda: [f"RANKD_{name.upper()}" for name in Settings.model_fields],
    "commands": lambda: list(commands(get_command(app))),
    "keys": lambda: [name for section in SECTIONS for name in section.model_fields],
    "routes": lambda: list(create_app().openapi()["paths"]),
    "metrics": lambda: [
        metric.name for metric in REGISTRY.collect() if re.fullmatch("rankd_.*(?<!_created)", metric.name)
    ],
}


@pytest.mark.parametrize("kind", NAMES)
def test_the_references_name_everything(kind):
    names = NAMES[kind]()
    assert len(names) > 9
    assert [name for name in names if not re.search(rf"[`. \[]{re.escape(name)}(_total)?(\W)", MANUAL)] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
