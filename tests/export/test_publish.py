"""An exported bundle gives torch's scores, or it is not published."""

import numpy as np
import onnx
import polars as pl
import pytest
import torch

from rankd.bundles.bundle import Bundle
from rankd.errors import RankdError
from rankd.registry.versions import ModelRegistry
from rankd.settings import Settings
from rankd_training.export import bundle as publishing
from rankd_training.fit.stage import tensors
from rankd_training.jobs.score import score
from tests.sites import fitted, publish, write_files, write_site


@pytest.mark.parametrize("name", ["main", "din"])
@pytest.mark.parametrize(("requests", "candidates"), [(1, 1), (1, 7), (4, 3), (1, 500)])
@pytest.mark.parametrize("entries", [0, 1, 6])
def test_onnx_equals_torch(site, name, requests, candidates, entries):
    model = site.trained[name]
    rows = np.random.default_rng(0).integers(len(model.samples.rows), size=(requests, candidates))
    inputs = model.trainer.batches.inputs(model.split.test[-requests:], rows)
    inputs |= {key: array[:, : max(1, entries)].copy() for key, array in inputs.items() if key.startswith("history")}
    inputs["history.mask"] *= entries > 0
    with torch.no_grad():
        expected = model.trainer.scorer(model.trainer.whole_table(), tensors(inputs))
    np.testing.assert_allclose(Bundle(model.path, allow_int8=False).graph.heads(inputs), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "options", ['bilinear = "all"\nhistory = "sum"\nsqueeze = "mean"', 'bilinear = "interaction"\nhistory = "none"']
)
def test_every_kind_of_fibinet_passes_the_exports_check(tmp_path, options):
    write_site(tmp_path, requests=200)
    text = (tmp_path / "rankd.toml").read_text().replace("hidden =", f"{options}\nhidden =")
    assert Bundle(fitted(write_files(tmp_path, text), models=tmp_path / "models").path).manifest.type == "fibinet"


def test_int8_is_served_close_to_float32_with_weights_that_cannot_saturate(site):
    model = site.trained["main"]
    bundle = Bundle(model.path)
    assert bundle.precision == "int8"
    gap = model.trainer.batches.heads(model.split.test, bundle.graph.heads) - model.trainer.heads(model.split.test)
    assert 0 < np.abs(gap).mean() < 0.005
    constants = onnx.load(model.path / "model.int8.onnx").graph.initializer
    weights = [onnx.numpy_helper.to_array(t) for t in constants if t.data_type == onnx.TensorProto.INT8]
    assert {np.abs(matrix).max() for matrix in weights} == {64}


def test_int8_that_costs_too_much_auc_is_left_out(site, tmp_path, monkeypatch):
    monkeypatch.setattr("rankd_training.export.int8.WEIGHT_LIMIT", 0.51)
    model = site.trained["main"]
    version, manifest = publish(model.trainer, model.split.validation, ModelRegistry(tmp_path), "main")
    assert manifest.metrics["int8"]["auc_cost"] > 0.0005
    assert Bundle(tmp_path / "main" / version).precision == "float32"


def test_a_graph_that_differs_from_torch_is_not_published(site, models, monkeypatch):
    model, store = site.trained["main"], ModelRegistry(models)
    monkeypatch.setattr(
        publishing, "tensors", lambda inputs: tensors(inputs | {"history.mask": inputs["history.mask"] * 0})
    )
    with pytest.raises(RankdError, match="differs from torch"):
        publish(model.trainer, model.split.validation, store, "main")
    assert [path.name for path in (models / "main").iterdir()] == [model.version]


def test_a_labelled_log_scores_as_it_did_in_training(tmp_path):
    write_site(tmp_path, requests=200)
    config = write_files(tmp_path, (tmp_path / "rankd.toml").read_text().replace("enabled = false", "enabled = true"))
    model, settings = (
        fitted(config, "din", tmp_path / "models"),
        Settings(models=tmp_path / "models", precision="float32"),
    )
    score(config, settings, tmp_path / "events.csv", tmp_path / "scores.parquet")
    found = pl.read_parquet(tmp_path / "scores.parquet")["score"].gather(model.samples.column("row"))
    np.testing.assert_allclose(found, model.trainer.scores(np.arange(len(model.samples))), rtol=0, atol=1e-5)
