"""Exporting a Scorer as an ONNX graph that takes any number of requests, candidates, values and history entries."""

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

_SECOND_AXIS = {"user": {}, "item": {1: "N"}}  # A history's second axis is named after that history.


class _Positional(nn.Module):
    """Gives a Scorer positional inputs, as the exporter needs, and its explanations as further outputs."""

    def __init__(self, scorer: Scorer, names: list[str]) -> None:
        super().__init__()
        self.scorer, self.names = scorer, names

    def forward(self, table: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        with record_activations(list(explained(self.scorer).values())) as activations:
            scores = self.scorer(table, dict(zip(self.names, inputs, strict=True)))
        return scores, *map(activations.__getitem__, explained(self.scorer).values())


def explained(scorer: Scorer) -> dict[str, HookPoint]:
    """Return the hook points whose activations explain a score, by their names."""
    return {tap.name: tap for tap in hook_points(scorer.network, "field_weights", "attention")}


def to_onnx(scorer: Scorer, example: Inputs) -> tuple[onnx.ModelProto, onnx.ModelProto | None]:
    """Return the graph of the scores, and the graph of their explanations if the model has any.

    Only the names, types and sizes of the example's inputs matter.
    """
    axes = {
        name: {0: "B", **_SECOND_AXIS.get(group, {1: group}), **({2: name} if ".list" in name else {})}
        for name, group in ((name, name.split(".")[0]) for name in example)
    }
    # No free axis has size 1 while tracing, so that nothing can be specialised to it.
    inputs = [
        torch.from_numpy(array).new_zeros([3 if k in axes[name] else size for k, size in enumerate(array.shape)])
        for name, array in example.items()
    ]
    explanations, table = list(explained(scorer)), scorer.embedding.reserved_rows().detach()
    outputs = {SCORES: {0: "B", 1: "N"}} | {name: {0: "B", 1: "N", 2: name} for name in explanations}
    with torch.no_grad():
        whole = _traced(
            _Positional(scorer, list(example)).eval(), (table, *inputs), {TABLE: {0: "rows"}} | axes, outputs
        )
    return _subgraph(whole, [SCORES]), _subgraph(whole, explanations) if explanations else None


def _traced(module: nn.Module, example: tuple[Tensor, ...], inputs: Axes, outputs: Axes) -> bytes:
    """Export with the TorchScript exporter, although torch has deprecated it.

    In torch 2.16, the torch.export exporter gives graphs that are no faster, and takes 4 to 8 s for an export that
    takes under half a second here. Every `rankd train` and every published version would pay that. It also cannot read
    a weight's values while it traces, as FiBiNET's SENET does. benchmarks/exporters.py measures both, and its
    `with_torch_export` can replace this function once torch has removed the older exporter.
    """
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using the legacy TorchScript-based ONNX export", DeprecationWarning)
        warnings.filterwarnings("ignore", "The feature will be removed", DeprecationWarning, r"torch\.onnx|contextlib")
        warnings.filterwarnings("ignore", "Constant folding - Only steps=1", UserWarning)  # onnxruntime folds them.
        warnings.simplefilter("ignore", TracerWarning)  # The check of each export would find what it warns of.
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
    """Return the nodes that these outputs depend on, and the names of all tensors that those nodes read."""
    names = set(outputs)
    for node in reversed(nodes):
        if names.intersection(node.output):
            names.update(filter(None, node.input))
    return [node for node in nodes if names.intersection(node.output)], names


def _subgraph(whole: bytes, outputs: list[str]) -> onnx.ModelProto:
    """Return the optimised part of a graph that computes these outputs."""
    graph = (model := onnx.load_model_from_string(whole)).graph
    nodes, names = needed(graph.node, outputs)
    ends, weights = [x for x in graph.output if x.name in outputs], [x for x in graph.initializer if x.name in names]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, ends, weights))
    _move_lookups_out(model.graph)
    return optimised(model)


def _move_lookups_out(graph: onnx.GraphProto) -> None:
    """Make single-valued fields' embeddings inputs of the graph. numpy fetches them in a third of the time."""
    inputs = {x.name: [axis.dim_param or axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in graph.input}
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] == TABLE and (rows := node.input[1]).endswith(".rows"):
            shape = [*inputs[rows], inputs[TABLE][1]]
            graph.input.append(onnx.helper.make_tensor_value_info(EMBEDDED + rows, onnx.TensorProto.FLOAT, shape))
            node.CopyFrom(onnx.helper.make_node("Identity", [EMBEDDED + rows], node.output))


def optimised(model: onnx.ModelProto, *, fused: bool = False) -> onnx.ModelProto:
    """Fold the graph's constants, so that each layer's final matrix is in the file.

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
