import os
import pickle
import shutil
from types import SimpleNamespace

import pytest
import redis
from filelock import FileLock
from hypothesis import HealthCheck, settings

from rankd_training.config import Config
from tests import processes, sites

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    port = processes.free_port()
    with processes.redis_server(port, tmp_path_factory.mktemp("redis")):
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture(params=["sqlite", "redis"])
def new_store(request, tmp_path_factory):
    """A function that gives the location of an empty store."""

    def new():
        if request.param == "sqlite":
            return str(tmp_path_factory.mktemp("store") / "store.sqlite")
        with redis.from_url(url := request.getfixturevalue("redis_url")) as client:
            client.flushall()
        return url

    return new


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The site with every field type, and both of its models. Tests only read it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "site"  # one for all processes
    with FileLock(f"{folder}.lock"):
        if not (kept := folder.with_suffix(".pickle")).exists():
            sites.write_site(folder)
            config, models = Config(folder / "rankd.toml"), folder / "models_store"
            trained = {name: sites.fitted(config, name, models) for name in config.models}
            kept.write_bytes(
                pickle.dumps(SimpleNamespace(folder=folder, config=config, models=models, trained=trained))
            )
        return pickle.loads(kept.read_bytes())


@pytest.fixture
def models(site, tmp_path):
    """A model registry of the test's own, holding the site's main model."""
    shutil.copytree(site.models / "main", tmp_path / "models_store/main")
    return tmp_path / "models_store"


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    """Tests that retrain in process wait for their own writes."""
    monkeypatch.setattr("rankd_training.online.journal.drain.SETTLING", 0)
    for name, value in processes.PATIENT.items():
        monkeypatch.setenv(f"RANKD_{name.upper()}", str(value))


def pytest_collection_modifyitems(items):
    """The longest files go first, so that all processes end together."""
    longest = "test_real_data.py", "test_gate.py", "test_training.py", "test_retrain.py", "test_left_alone.py"
    items.sort(key=lambda item: item.path.name not in (*longest, "test_commands.py", "test_contract.py"))
