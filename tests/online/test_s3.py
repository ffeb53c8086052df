"""The registry and the trainer's state on S3-compatible storage, shared between machines."""

from pathlib import Path

from rankd.mirror import S3Mirror
from rankd.registry.remote import open_registry
from tests.loops import CONFIG, Shop
from tests.processes import eventually, rankd, service
from tests.s3 import s3  # noqa: F401
from tests.sites import write_files


def test_a_trainer_and_a_service_share_only_s3_and_the_store(tmp_path, s3, monkeypatch):  # noqa: F811
    def move(name):
        """To another machine, whose copies start empty."""
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        shop.config = write_files(tmp_path / name, shop.config.path.read_text())

    shop = Shop(tmp_path, config=CONFIG + "[retrain]\nkeep_versions = 2")
    shop.settings.models, shop.settings.state, reports = Path("s3://rankd/models"), Path("s3://rankd/state"), []
    for machine in "abc":
        move(machine)
        shop.hour()
        reports += shop.retrain()
    assert [(report["outcome"], report["rows"]) for report in reports] == [("published", 3000)] * 3
    assert open_registry(shop.settings.models).versions("main") == [report["version"] for report in reports[1:]]
    S3Mirror(shop.settings.models).put({"main/20990101T000000.000Z/model.onnx": b"half"})
    move("replica")
    settings = {"models": "s3://rankd/models", "store": shop.settings.store}

    def version(http):
        return http.post("/v1/rank", json={"candidates": [1]}).json()["version"]

    with service(**settings) as http:
        assert version(http) == reports[2]["version"]
        assert http.get("/v1/models").json()["training"]["main"]["periods"] == {"published": 3}
        rankd("models", "rollback", cwd=tmp_path, **settings)
        eventually(lambda: version(http) == reports[1]["version"])
    s3.kill()
    with service(**settings) as http:
        assert version(http) == reports[1]["version"]
    assert "s3://rankd/models is not available" in rankd("models", "list", cwd=tmp_path, check=False, **settings).stderr
