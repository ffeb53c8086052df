"""A Scorer as an ONNX graph that takes any number of requests, candidates, list values and history entries."""

import io
import warnings
from collections.abc import Iterable, Sequence
from tempfile import TemporaryDirectory

import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.jit._trace import TracerWarning

from rankd.bundles.graph import EMBEDDED, SCORES, TABLE
from rankd.features.encoder import Inputs
from rankd_training.layers.hooks import HookPoint, hook_points, record_activations
from rankd_training.models.scorer import Scorer

type Axes = dict[str, dict[int, str]]  # the names of each tensor's free axes

_SECOND_AXIS = {"user": {}, "item": {1: "N"}}  # a history's is named after it


class _Positional(nn.Module):
    def __init__(self, scorer: Scorer, names: list[str]) -> None:
        super().__init__()
        self.scorer, self.names = scorer, names

    def forward(self, table: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        with record_activations(list(explained(self.scorer).values())) as heard:
            scores = self.scorer(table, dict(zip(self.names, inputs, strict=True)))
        return scores, *map(heard.__getitem__, explained(self.scorer).values())


def explained(scorer: Scorer) -> dict[str, HookPoint]:
    return {tap.name: tap for tap in hook_points(scorer.network, "field_weights", "attention")}


def to_onnx(scorer: Scorer, example: Inputs) -> tuple[onnx.ModelProto, onnx.ModelProto | None]:
    """The graph of the scores, and that of what explains them. Only the example's names, types and sizes matter."""
    axes = {
        name: {0: "B", **_SECOND_AXIS.get(group, {1: group}), **({2: name} if ".list" in name else {})}
        for name, group in ((name, name.split(".")[0]) for name in example)
    }
    # No free axis has size 1 while tracing, so that nothing can be specialised to it.
    inputs = [
        torch.from_numpy(array).new_zeros([3 if k in axes[name] else size for k, size in enumerate(array.shape)])
        for name, array in example.items()
    ]
    told, table = list(explained(scorer)), scorer.embedding.reserved_rows().detach()
    outputs = {SCORES: {0: "B", 1: "N"}} | {name: {0: "B", 1: "N", 2: name} for name in told}
    with torch.no_grad():
        whole = _traced(
            _Positional(scorer, list(example)).eval(), (table, *inputs), {TABLE: {0: "rows"}} | axes, outputs
        )
    return _part(whole, [SCORES]), _part(whole, told) if told else None


def _traced(module: nn.Module, example: tuple[Tensor, ...], inputs: Axes, outputs: Axes) -> bytes:
    """With the TorchScript exporter, although torch has deprecated it. benchmarks/exporters.py measures the other.

    In torch 2.16, the torch.export exporter gives duet a graph that is as fast (119 nodes and 1.56 ms for 500
    candidates with both), but it takes 11.5 s of CPU instead of 0.2 s; din takes 6 s and dien 19 s. Every published
    version would pay that, and the tests publish hundreds. Nor can it export FiBiNET as it is written.
    """
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using the legacy TorchScript-based ONNX export", DeprecationWarning)
        warnings.filterwarnings("ignore", "The feature will be removed", DeprecationWarning, r"torch\.onnx|contextlib")
        warnings.filterwarnings("ignore", "Constant folding - Only steps=1", UserWarning)  # onnxruntime folds them
        warnings.simplefilter("ignore", TracerWarning)  # what it warns of, the check of every export would find
        torch.onnx.export(
            module,
            example,
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=18,
            dynamo=False,
        )
    return file.getvalue()


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that these outputs depend on, and the names that those read."""
    names = set(outputs)
    for node in reversed(nodes):
        if names.intersection(node.output):
            names.update(filter(None, node.input))
    return [node for node in nodes if names.intersection(node.output)], names


def _part(whole: bytes, outputs: list[str]) -> onnx.ModelProto:
    graph = (model := onnx.load_model_from_string(whole)).graph
    nodes, names = needed(graph.node, outputs)
    ends, weights = [x for x in graph.output if x.name in outputs], [x for x in graph.initializer if x.name in names]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, ends, weights))
    _take_rows_outside(model.graph)
    return optimised(model)


def _take_rows_outside(graph: onnx.GraphProto) -> None:
    """The embeddings of single-valued fields become inputs: numpy fetches them in a third of onnxruntime's time."""
    inputs = {x.name: [axis.dim_param or axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in graph.input}
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] == TABLE and (rows := node.input[1]).endswith(".rows"):
            shape = [*inputs[rows], inputs[TABLE][1]]
            graph.input.append(onnx.helper.make_tensor_value_info(EMBEDDED + rows, onnx.TensorProto.FLOAT, shape))
            node.CopyFrom(onnx.helper.make_node("Identity", [EMBEDDED + rows], node.output))


def optimised(model: onnx.ModelProto, *, fused: bool = False) -> onnx.ModelProto:
    """With all computed that depends on weights alone, so that each layer's matrix stands in the file.

    A `fused` graph uses onnxruntime's own operators, and needs no more work when a worker opens it.
    Both kinds are the same on any processor.
    """
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if fused else levels.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/optimised.onnx"
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
        return onnx.load(options.optimized_model_filepath)
