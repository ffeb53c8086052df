"""python -m benchmarks.exporters [TYPE...]: torch's two ONNX exporters, on the same fitted models and one thread.

rankd stays with the TorchScript exporter, because torch.export takes many times as long to give a graph.
"""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from timeit import timeit
from unittest.mock import patch

import numpy as np
import torch

from rankd.bundles.graph import Graph, max_difference
from rankd_training.export import onnx_graph
from rankd_training.export.int8 import quantise
from rankd_training.fit.stage import tensors
from rankd_training.layers import shapes
from rankd_training.layers.senet import Senet
from tests.sites import EVERY_TYPE, fitted, write_files, write_site

CANDIDATES = 20, 100, 500


def onnx_reshape(x, shape):
    """What `shapes.reshape` gives the TorchScript exporter, so that both get the same help."""
    sizes = shapes._reshape(x, shape).shape
    return torch.onnx.ops.symbolic("Reshape", (x, torch.tensor(shape)), dtype=x.dtype, shape=sizes, version=18)


def with_torch_export(module, example, inputs, outputs):
    table, *others = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in inputs.values())
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    # torch.export cannot read a weight's values while it traces, so FiBiNET's are read beforehand.
    known = {layer: layer.user_gate_weights() for layer in module.modules() if isinstance(layer, Senet)}
    with (
        patch.object(shapes._Reshape, "apply", onnx_reshape),
        patch.object(Senet, "user_gate_weights", lambda layer: known[layer]),
    ):
        program = torch.onnx.export(
            module, example, dynamic_shapes=(table, tuple(others)), opset_version=18, verbose=False, **names
        )
    return program.model_proto.SerializeToString()


def graphs(trainer, exporter, requests):
    """The seconds of an export, its number of nodes, and its graph in each precision."""
    table, start = trainer.whole_table().numpy(), process_time()
    with patch.object(onnx_graph, "_traced", with_torch_export) if exporter == "torch.export" else nullcontext():
        whole, _ = onnx_graph.to_onnx(trainer.scorer, requests[0])
    seconds, found = process_time() - start, {"float32": Graph(whole.SerializeToString(), table)}
    with torch.no_grad():
        expected = trainer.scorer(trainer.whole_table(), tensors(requests[0])).numpy()
    assert max_difference(found["float32"].heads(requests[0]), expected) < 1e-5, "its scores are not torch's"
    if small := quantise(whole, table, requests):
        found["int8"] = Graph(small.SerializeToString(), table, fused=True)
    return seconds, len(whole.graph.node), found


def measure(folder, kind):
    text = EVERY_TYPE.split("[models.main]")[0].replace("enabled = false", "").replace("length = 6", "length = 20")
    model = fitted(write_files(folder, f'{text}[models.main]\ntype = "{kind}"\nepochs = 1'))
    user, random = model.split.test[-1:], np.random.default_rng(0)
    requests = [model.trainer.batches.inputs(user, random.integers(3000, size=(1, count))) for count in CANDIDATES]
    runs = {}
    for exporter in ("TorchScript", "torch.export"):
        try:
            seconds, nodes, found = graphs(model.trainer, exporter, requests)
        except Exception as error:
            print(f"| {kind} | {exporter} | fails: {str(error.__cause__ or error).splitlines()[0][:200]} |")
            continue
        runs |= {f"{exporter} | {seconds:.1f} | {nodes} | {precision}": graph for precision, graph in found.items()}
    turns = [
        [
            [timeit(partial(graph.heads, inputs), timer=process_time, number=2) / 2 for inputs in requests]
            for graph in runs.values()
        ]
        for _ in range(40)
    ]
    for name, times in zip(runs, np.quantile(turns, 0.1, axis=0), strict=True):
        print("|", " | ".join([kind, name, *(f"{seconds * 1e6:.0f}" for seconds in times)]), "|", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    columns = ["Model", "Exporter", "Export, s", "Nodes", "Precision", *(f"µs for {count}" for count in CANDIDATES)]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    with TemporaryDirectory() as scratch:
        write_site(Path(scratch), requests=300)
        for kind in sys.argv[1:] or ["duet", "fibinet", "din", "dien", "dsin"]:
            measure(Path(scratch), kind)
