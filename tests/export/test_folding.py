"""With many user fields, FiBiNET's export folds the user side of both branches into each request's weights."""

import numpy as np
import onnx
import polars as pl
import pytest
import torch

from rankd.bundles.graph import Graph
from rankd_training.export.int8 import quantise
from rankd_training.export.onnx_graph import to_onnx
from rankd_training.fit.stage import tensors
from tests.sites import fitted, write_files

USER, ITEM = [f"u{k}" for k in range(12)], [f"i{k}" for k in range(6)]


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    random = np.random.default_rng(0)
    events = pl.DataFrame({name: random.integers(6, size=3000) for name in USER + ITEM})
    events = events.with_columns(y=(pl.col("u0") + pl.col("i0")) % 2)
    text = '[data]\nevents = "events.csv"\nlabel = "y"\n[models.main]\nhidden = [400]\nepochs = 1\nbatch_size = 100\n'
    for side, names in {"context": USER, "item": ITEM}.items():
        text += f"[features.{side}]\n" + "".join(f'{name} = "category"\n' for name in names)
    return fitted(write_files(tmp_path_factory.mktemp("wide"), text, events=events.write_csv())).trainer


@pytest.mark.parametrize(("cut", "folds"), [(0, 3), (2, 3), (3, 2)])
def test_both_graphs_give_torchs_scores_however_many_gates_the_relu_can_cut(trainer, cut, folds):
    with torch.no_grad():
        out = trainer.scorer.network.senet.out.abs_()
        out[0, :cut] = -out[1:, :cut].sum(0)
    random, table = np.random.default_rng(0), trainer.whole_table()
    batches = [
        trainer.batches.inputs(random.integers(3000, size=9), random.integers(3000, size=(9, 20))) for _ in range(6)
    ]
    float_model, _ = to_onnx(trainer.scorer, inputs := batches.pop())
    int8_model = quantise(float_model, table.numpy(), batches)
    float_graph, int8_graph = (
        Graph(onnx.ModelProto.SerializeToString(graph), table.numpy()) for graph in (float_model, int8_model)
    )
    with torch.no_grad():
        expected = trainer.scorer(table, tensors(inputs)).numpy()
    assert sum(node.op_type == "QLinearConv" for node in int8_model.graph.node) == folds
    np.testing.assert_allclose(float_graph.heads(inputs), expected, rtol=0, atol=1e-5)
    assert np.abs(int8_graph.heads(inputs) - expected).mean() < 0.05 * expected.std()
    few = {name: array[:, [7, 2]] if name.startswith("item") else array for name, array in inputs.items()}
    np.testing.assert_allclose(int8_graph.heads(few), int8_graph.heads(inputs)[:, [7, 2]], rtol=0, atol=1e-6)
