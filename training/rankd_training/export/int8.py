"""An int8 graph from a float32 one.

Each input has one fixed scale, so a score does not depend on the other candidates. Weights have a scale for each
output and stay within ±64, so the 16-bit sums of processors without VNNI cannot saturate: 2 · 255 · 64 < 2^15.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rankd.bundles.graph import TABLE, open_session
from rankd.features.encoder import Inputs

SMALLEST = 12_000  # weights; a smaller product gains less than quantising its input costs
SMALLEST_STACK = 100_000  # a stack of small products gains only in the cache that its weights take
WEIGHT_LIMIT = 64
_SAMPLE = 256  # rows kept of each input from each batch


def quantise(model: onnx.ModelProto, table: NDArray[np.float32], batches: Iterable[Inputs]) -> onnx.ModelProto | None:
    """None if no layer is large enough. `batches` show the range of each layer's input."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}
    layers = {
        node.output[0]: _parts(node.input[0], producers)
        for node in model.graph.node
        if node.op_type == "MatMul" and (w := constants.get(node.input[1])) is not None
        if (w.ndim == 2 and w.size >= SMALLEST) or (w.ndim == 3 and w.size >= SMALLEST_STACK)
    }
    if not layers:
        return None
    seen = _observe(model, sorted({part for parts in layers.values() for part in parts}), table, batches)
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if parts := layers.get(node.output[0]):
            nodes += _int8_product(node, {part: seen[part] for part in parts}, constants)
        else:
            nodes.append(node)
    needed = {output.name for output in model.graph.output}
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
    graph = helper.make_graph(
        [node for node in nodes if needed.intersection(node.output)],
        "int8",
        model.graph.input,
        model.graph.output,
        [numpy_helper.from_array(value, name) for name, value in constants.items() if name in needed],
    )
    opsets = {opset.domain: opset for opset in model.opset_import if not opset.domain}
    opsets["com.microsoft"] = helper.make_opsetid("com.microsoft", 1)
    return helper.make_model(graph, opset_imports=opsets.values(), ir_version=model.ir_version)


def _parts(name: str, producers: dict[str, onnx.NodeProto]) -> list[str]:
    """The tensors that a layer's input [B, n, K] is joined from. Each gets a scale of its own."""
    node = producers.get(name)
    if node is not None and node.op_type == "Concat" and node.attribute[0].i == 2:
        return [part for joined in node.input for part in _parts(joined, producers)]
    return [name]


def _int8_product(
    node: onnx.NodeProto, parts: dict[str, NDArray[np.float32]], constants: dict[str, NDArray[Any]]
) -> list[onnx.NodeProto]:
    def constant(role: str, value: Any, dtype: type[np.generic]) -> str:
        constants[f"{node.output[0]}.{role}"] = np.array(value, dtype)
        return f"{node.output[0]}.{role}"

    zero_point = 128 if any(values.min() < 0 for values in parts.values()) else 0
    scales = [_input_scale(values, zero_point) for values in parts.values()]
    matrix = constants[node.input[1]] * np.repeat(scales, [values.shape[1] for values in parts.values()])[:, None]
    steps = np.maximum(np.abs(matrix).reshape(-1, matrix.shape[-1]).max(axis=0), 1e-30) / WEIGHT_LIMIT
    zero = constant("zero", zero_point, np.uint8)
    nodes = [
        helper.make_node("QuantizeLinear", [part, constant(f"scale{k}", scale, np.float32), zero], [f"{zero}.{k}"])
        for k, (part, scale) in enumerate(zip(parts, scales, strict=True))
    ]
    if len(nodes) > 1:
        nodes.append(helper.make_node("Concat", [part.output[0] for part in nodes], [f"{zero}.all"], axis=2))
    inputs = [nodes[-1].output[0], constant("weight", np.round(matrix / steps), np.int8)]
    inputs += [constant("one", 1, np.float32), constant("steps", steps, np.float32), zero]
    return [*nodes, helper.make_node("MatMulIntegerToFloat", inputs, node.output, domain="com.microsoft")]


def _observe(
    model: onnx.ModelProto, names: list[str], table: NDArray[np.float32], batches: Iterable[Inputs]
) -> dict[str, NDArray[np.float32]]:
    """A sample [rows, K] of the values that each named tensor takes."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    session, random = open_session(probe.SerializeToString()), np.random.default_rng(0)
    seen: dict[str, list[NDArray[np.float32]]] = {name: [] for name in names}
    for inputs in batches:
        for name, values in zip(names, session.run(names, {TABLE: table, **inputs}), strict=True):
            seen[name].append(random.permutation(values.reshape(-1, values.shape[-1]))[:_SAMPLE])
    return {name: np.concatenate(parts) for name, parts in seen.items()}


def _input_scale(values: NDArray[np.float32], zero_point: int) -> float:
    """The scale with the least squared error: products have long tails that are best clipped."""

    def error(scale: float) -> float:
        return float(np.square(np.round(values / scale).clip(-zero_point, 255 - zero_point) * scale - values).sum())

    widest = max(float(np.abs(values).max()), 1e-12) / (255 - zero_point)
    return min((widest * 0.8**k for k in range(10)), key=error)
