"""What installing and importing rankd asks of a machine, and what it leaves there."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
import warnings
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIRED = {r.name: r for r in map(Requirement, PROJECT["dependencies"] + EXTRAS["train"] + EXTRAS["s3"])}
VERSION = (ROOT / ".python-version").read_text().strip()


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def imported():
    for path in (path for folder in ("service", "training") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.split(".")[0]


def test_every_imported_library_is_required_with_a_floor_and_no_pin():
    libraries, owners = (
        set(imported()) - sys.stdlib_module_names - {"rankd", "rankd_training"},
        packages_distributions(),
    )
    assert {canonicalize_name(owners[name][0]) for name in libraries} - REQUIRED.keys() == set()
    assert [name for name, r in REQUIRED.items() if [limit.operator for limit in r.specifier] != [">="]] == []


@pytest.mark.parametrize(("name", "release"), [("msgspec", "0.20"), ("hiredis", "3.1")])
def test_no_floor_admits_a_release_that_is_known_not_to_work(name, release):
    assert release not in REQUIRED[name].specifier


def test_the_package_and_the_images_name_one_python():
    assert PROJECT["requires-python"] == f">={VERSION}"
    images = [line.split()[1] for line in (ROOT / "Dockerfile").read_text().splitlines() if line.startswith("FROM")]
    assert set(images) == {f"python:{VERSION}-slim"}


@pytest.mark.parametrize("kind", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_a_deprecation_fails_the_tests(kind):
    with pytest.raises(kind):
        warnings.warn("This will change.", kind, stacklevel=1)


def test_the_client_needs_nothing_that_windows_lacks():
    marker = REQUIRED["uvloop"].marker
    assert [marker.evaluate({"sys_platform": name}) for name in ("win32", "linux", "darwin")] == [False, True, True]
    absent = dict.fromkeys(["uvloop", "fcntl", "resource", "rankd.memory"])  # the last one calls CDLL(None)
    python(f"import sys; sys.modules.update({absent}); import rankd; rankd.Client().close(); rankd.AsyncClient()")


@pytest.mark.parametrize(
    "code", ["from rankd import Ranker", "import rankd.api.app", "import rankd_training.export.onnx_graph"]
)
def test_onnxruntime_leaves_no_device_id_and_queues_no_event(tmp_path, code):
    # onnxruntime is also quiet where a variable tells it that it runs in CI, so the environment is nearly empty.
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ} | {"HOME": str(tmp_path)}
    python(f"{code}; import sys; assert 'onnxruntime' in sys.modules", env=env)
    assert list(tmp_path.rglob("*")) == []


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def make_venv(tmp_path):
    """Runs make's first step in a copy, where the PATH has a shim that fails, and then the folder `later`."""
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    for name in (f"python{VERSION}", "python3"):
        program(tmp_path / "shims" / name, "exit 127")
    for name in ("bash", "dirname", "make", "rm"):
        (tmp_path / "shims" / name).symlink_to(shutil.which(name))

    def make(*arguments):
        env = {"PATH": f"{tmp_path}/shims:{tmp_path}/later"}
        command = ["make", ".venv/pyvenv.cfg", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return make


def test_make_replaces_another_pythons_venv_once(tmp_path, make_venv):
    program(tmp_path / f"later/python{VERSION}", f'exec "{sys.executable}" "$@"')
    program(tmp_path / ".venv/bin/python", "exit 1")
    for name in ("pyvenv.cfg", ".with-train"):
        (tmp_path / ".venv" / name).touch()
    assert make_venv().returncode == 0
    assert f"(python {VERSION})" in subprocess.check_output([tmp_path / ".venv/bin/pip", "--version"], text=True)
    stamp = tmp_path / ".venv/.with-train"
    assert not stamp.exists()
    stamp.touch()
    assert make_venv().returncode == 0
    assert stamp.exists()


def test_make_asks_uv_for_a_python_that_is_not_on_the_path(tmp_path, make_venv):
    assert f"Install Python {VERSION} or uv" in make_venv().stderr
    program(tmp_path / "later/uv", '[ "$1" = --version ] && exit; echo "$@" > asked; exit 1')
    assert "uv could not get it" in make_venv().stderr
    assert f"--python {VERSION} .venv" in (tmp_path / "asked").read_text()
    assert f"PYTHON=python3 is not a Python {VERSION}" in make_venv("PYTHON=python3").stderr
