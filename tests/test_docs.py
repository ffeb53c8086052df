"""The docs' examples run, the generated pages are current, and the references name everything."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest
from prometheus_client import REGISTRY
from pydantic import BaseModel
from typer.main import get_command

from docs import generate
from rankd.api.app import create_app
from rankd.cli.main import app
from rankd.ranking.messages import Ranking
from rankd.settings import Settings, read_settings
from rankd_training import config
from rankd_training.models import NETWORKS
from tests.processes import ROOT, environment, free_port, service

MANUAL = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "examples/README.md", "models_store/README.md")
    for path in ROOT.glob(pattern)
)


def fenced(page):
    """Return each code block of a page as the text after its opening fence, such as "json reply", and its code."""
    return re.findall(r"^ *```(.*?)\n(.*?)^ *```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for label, code in fenced(page) if label == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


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


@pytest.mark.parametrize("page", [page for page in pages_with("python") if page != "docs/backend.md"])
def test_a_pages_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks(page, "python")), {"__name__": "example"})


@pytest.mark.parametrize("page", pages_with("toml"))
def test_every_toml_block_is_a_valid_config(page, tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text("".join(blocks("docs/models.md", "python")))
    monkeypatch.syspath_prepend(tmp_path)
    for text in blocks(page, "toml"):
        (path := tmp_path / "rankd.toml").write_text(text)
        config.Config(path)
        read_settings(path)


def test_the_service_accepts_every_json_request_and_every_reply_has_its_shape(models, tmp_path):
    """A JSON block says what it is after its fence: "json POST /v1/rank", or "json reply" for a ranking."""
    examples = [(label, code) for page in PAGES for label, code in fenced(page) if label.startswith("json")]
    assert len(examples) > 5
    with service(models=models, store=tmp_path / "store.sqlite") as http:
        for label, code in examples:
            match label.split():
                case ["json", "reply"]:
                    assert msgspec.to_builtins(msgspec.json.decode(code, type=Ranking)) == msgspec.json.decode(code)
                case ["json", method, path]:
                    reply = http.request(method, path, content=code, headers={"Content-Type": "application/json"})
                    assert reply.status_code == 200, (code, reply.text)
                case _:
                    pytest.fail(f"This block does not say which route takes it: {code}")


def test_every_command_line_parses():
    scripts = "".join(script for page in PAGES for script in blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|\s)(rankd [^#&|;>\n]*)", re.sub(r"#.*", "", scripts))
    assert len(lines) > 30
    runnable = generate.commands()
    for line in lines:
        words = shlex.split(line)
        length = 2 if " ".join(words[:2]) in runnable else 3
        name = " ".join(words[:length])
        runnable[name].make_context(name, words[length:])  # this parses the options, and does not run the command


def test_the_generated_pages_are_current():
    for name, text in generate.pages().items():
        assert (ROOT / "docs" / name).read_text() == text, f"docs/{name} is out of date; run `python docs/generate.py`."


def test_every_setting_command_and_option_has_a_description():
    sections = [section for section, _ in generate.SECTIONS.values()]
    models = [Settings, *sections, *(network.Config for network in NETWORKS.values())]
    lacking = [
        f"{model.__qualname__}.{name}"
        for model in models
        for name in model.model_fields
        if not generate.describe(model, name)
    ]
    for name, command in generate.commands().items():
        lacking += [f"{name}: {part.name}" for part in (command, *command.params) if not part.help]
    assert lacking == []


class Described(BaseModel):
    width: int = 1
    """The width,
    on two lines."""
    depth: int = 1
    """The depth."""
    bare: int = 1


class Owner:
    class Config(Described):
        width: int = 2
        depth: int = 2
        """Another depth."""


def test_a_setting_that_only_changes_its_default_inherits_its_description():
    found = {name: generate.describe(Owner.Config, name) for name in Owner.Config.model_fields}
    assert found == {"width": "The width, on two lines.", "depth": "Another depth.", "bare": ""}


@pytest.mark.parametrize(
    ("words", "page"),
    [
        ("feature store", "store.md"),
        ("skew", "concepts.md"),
        ("point-in-time", "concepts.md"),
        ("attribution", "journal.md"),
        ("cold start", "concepts.md"),
        ("A/B test", "rollouts.md"),
    ],
)
def test_the_fields_own_words_find_a_heading(words, page):
    assert re.search(f"^#+ .*{words}", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.IGNORECASE)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if page.startswith("docs/") and f"({page})" not in readme] == []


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
    for page in (ROOT / name for name in PAGES):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
