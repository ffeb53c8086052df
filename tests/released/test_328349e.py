"""What the released commit stored opens whole."""

import pytest

from rankd.bundles.bundle import Bundle
from rankd.registry.versions import ModelRegistry
from tests.loops import service_on
from tests.released.projects import unpack


@pytest.fixture
def released(tmp_path, new_store):
    return unpack(tmp_path, new_store())


def assert_same_answers(shop, expected):
    with service_on(shop.clock, shop.settings) as http:
        assert {path: http.get(f"/v1/{path}").json() for path in expected["records"]} == expected["records"]
        for request, before in expected["rankings"]:
            now = http.post("/v1/rank", json=request).json()
            assert (now["version"], now["degraded"]) == (before["version"], [])
            assert now["items"] == [
                item | {"score": pytest.approx(item["score"], abs=1e-5)} for item in before["items"]
            ]


def test_its_bundles_and_store_give_the_same_scores_and_records(released):
    shop, expected = released
    assert [row["broken"] for row in ModelRegistry(shop.settings.models).summaries("main")] == [None] * 3
    assert_same_answers(shop, expected)


def test_its_waiting_events_are_learned_from_its_checkpoint(released):
    shop, expected = released
    models = ModelRegistry(shop.settings.models)
    before = Bundle(models.path("main", models.live("main"))).manifest
    (report,) = shop.retrain()
    assert (report["outcome"], report["rows"]) == ("published", expected["waiting_rows"])
    assert report["events"]["impression_joined"] == expected["waiting_rows"]
    after = Bundle(models.path("main", report["version"])).manifest
    assert after.learned_rows >= before.learned_rows + expected["waiting_rows"] * 0.8
    assert shop.outcomes() == ["empty"]


def test_a_refit_learns_its_journal_files(released):
    shop, expected = released
    (shop.folder / ".rankd/models/main/checkpoint.npz").unlink()
    assert [report["rows"] for report in shop.retrain()] == [expected["waiting_rows"]] * 3
