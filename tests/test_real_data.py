"""The configs of ../shared on their real data, where that folder is beside the checkout.

MovieLens is downloaded. Frappe and EB-NeRD take part if RANKD_TEST_DATA names a folder that holds them.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from rankd_training.config import Config
from tests.processes import rankd, service

SHARED = Path(__file__).parents[2] / "shared"
LEAST_AUC = {"movielens": 0.71, "frappe": 0.98, "ebnerd": 0.58}

pytestmark = pytest.mark.skipif(not (SHARED / "get-data").exists(), reason="../shared is not here")


@pytest.fixture(scope="module", params=LEAST_AUC)
def trained(request, tmp_path_factory):
    name, root = request.param, tmp_path_factory.mktemp("real")
    if (given := os.environ.get("RANKD_TEST_DATA")) and Path(given, name).is_dir():
        shutil.copytree(Path(given, name), root / name)
    elif name == "movielens":
        subprocess.run([sys.executable, SHARED / "get-data", root, name], check=True)
    else:
        pytest.skip(f"RANKD_TEST_DATA has no folder {name}")
    shutil.copyfile(SHARED / f"configs/{name}.toml", root / name / "rankd.toml")
    return root / name, json.loads(rankd("train", "--json", "--predictions", "test.parquet", cwd=root / name).stdout)


def test_default_settings_reach_their_auc(trained):
    folder, result = trained
    assert result["test"]["all"]["auc"] >= LEAST_AUC[folder.name]
    assert result["test"]["all"]["auc"] > result["test"]["popularity"]["auc"]


def test_the_service_and_batch_scoring_agree(trained, new_store):
    (folder, _), store = trained, new_store()
    config = Config(folder / "rankd.toml")
    rows = pl.read_parquet(folder / "test.parquet").drop(
        "score", config.data.label, "timestamp", "request_id", strict=False
    )
    rows.sample(50, seed=0).write_parquet(folder / "rows.parquet")
    rankd("load", cwd=folder, store=store)
    rankd("score", "rows.parquet", "--output", "scores.parquet", cwd=folder, precision="float32")
    with service(models=folder / "models_store", store=store, precision="float32") as http:
        for row in pl.read_parquet(folder / "scores.parquet").to_dicts():
            context = {field.name: row[field.name] for field in config.fields if field.side == "context"}
            request = {
                "user_id": row[config.data.user_id],
                "context": context,
                "candidates": [row[config.data.item_id]],
            }
            assert http.post("/v1/rank", json=request).json()["items"][0]["score"] == pytest.approx(
                row["score"], abs=1e-5
            )
