"""An int8 graph from a float32 one.

Each input has one fixed scale, so a score does not depend on the other candidates. Weights have a scale for each
output and stay within ±64, so the 16-bit sums of processors without VNNI cannot saturate: 2 · 255 · 64 < 2^15.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rankd.bundles.graph import TABLE, open_session
from rankd.features.encoder import Inputs
from rankd_training.export.onnx_graph import needed

SMALLEST = 12_000  # weights; a smaller product gains less than quantising its input costs
SMALLEST_STACK = 100_000  # a stack of small products gains only in the cache that its weights take
SMALLEST_FOLDED = 50_000  # these are quantised for each request
WEIGHT_LIMIT = 64
_SAMPLE = 256  # rows kept of each input from each batch
_INT8_PRODUCT = "MatMulIntegerToFloat"

Arrays = dict[str, NDArray[Any]]
Producers = dict[str, onnx.NodeProto]


class _Product(NamedTuple):
    """A MatMul to quantise. Each part of its input gets a scale of its own."""

    inputs: list[str]
    folded: list[str]  # for each part, the weights that the request's user side was folded into; none if they are fixed


def quantise(model: onnx.ModelProto, table: NDArray[np.float32], batches: Iterable[Inputs]) -> onnx.ModelProto | None:
    """None if no layer is large enough. `batches` show the range of each layer's input."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}
    layers = {node.output[0]: found for node in model.graph.node if (found := _product(node, producers, constants))}
    if not layers:
        return None
    seen = _observe(
        model, sorted({name for layer in layers.values() for name in layer.inputs + layer.folded}), table, batches
    )
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        nodes += _int8_product(node, layer, seen, constants) if (layer := layers.get(node.output[0])) else [node]
    nodes, names = needed(nodes, (output.name for output in model.graph.output))
    graph = helper.make_graph(
        _with_biases(nodes, constants),
        "int8",
        model.graph.input,
        model.graph.output,
        [numpy_helper.from_array(value, name) for name, value in constants.items() if name in names],
    )
    opsets = {opset.domain: opset for opset in model.opset_import if not opset.domain}
    opsets["com.microsoft"] = helper.make_opsetid("com.microsoft", 1)
    return helper.make_model(graph, opset_imports=opsets.values(), ir_version=model.ir_version)


def _product(node: onnx.NodeProto, producers: Producers, constants: Arrays) -> _Product | None:
    if node.op_type != "MatMul":
        return None
    inputs = _parts(node.input[0], producers, 2)
    if (weight := constants.get(node.input[1])) is not None:
        return (
            _Product(inputs, []) if weight.size >= {2: SMALLEST, 3: SMALLEST_STACK}.get(weight.ndim, np.inf) else None
        )
    if (turn := producers.get(node.input[1])) is None or turn.op_type != "Transpose":
        return None
    folded, size = _parts(turn.input[0], producers, 0), 0
    for fold in map(producers.get, folded):  # each must be the product with a stack of weights [K, S, out]
        if fold is None or fold.op_type != "MatMul" or np.ndim(stack := constants.get(fold.input[1], 0)) != 3:
            return None
        size += np.size(stack) // np.shape(stack)[1]
    return _Product(inputs, folded) if size >= SMALLEST_FOLDED and len(folded) == len(inputs) else None


def _parts(name: str, producers: Producers, axis: int) -> list[str]:
    """The tensors that this one is joined from."""
    node = producers.get(name)
    if node is not None and node.op_type == "Concat" and node.attribute[0].i == axis:
        return [part for joined in node.input for part in _parts(joined, producers, axis)]
    return [name]


def _int8_product(node: onnx.NodeProto, layer: _Product, seen: Arrays, constants: Arrays) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def constant(value: Any, dtype: type[np.generic]) -> str:
        constants[name := f"{node.output[0]}.constant{len(constants)}"] = np.array(value, dtype)
        return name

    def apply(operation: str, *inputs: str, **attributes: Any) -> str:
        if operation == "Concat" and len(inputs) == 1:
            return inputs[0]
        nodes.append(helper.make_node(operation, inputs, [f"{node.output[0]}.step{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    zero_point = 128 if any(seen[part].min() < 0 for part in layer.inputs) else 0
    zero, one = constant(zero_point, np.uint8), constant(1, np.float32)
    scales = [_input_scale(seen[part], zero_point) for part in layer.inputs]
    parts = [
        apply("QuantizeLinear", x, constant(s, np.float32), zero) for x, s in zip(layer.inputs, scales, strict=True)
    ]
    if layer.folded:
        matrix = np.concatenate([seen[name] * scale for name, scale in zip(layer.folded, scales, strict=True)])
    else:
        matrix = constants[node.input[1]] * np.repeat(scales, [seen[part].shape[1] for part in layer.inputs])[:, None]
    steps = np.maximum(np.abs(matrix).reshape(-1, matrix.shape[-1]).max(axis=0), 1e-30) / WEIGHT_LIMIT
    if layer.folded:
        scaled = (apply("Mul", x, constant(s / steps, np.float32)) for x, s in zip(layer.folded, scales, strict=True))
        weight = apply("Concat", *(apply("QuantizeLinear", x, one, constant(0, np.int8)) for x in scaled), axis=0)
        weight = apply("Clip", weight, constant(-WEIGHT_LIMIT, np.int8), constant(WEIGHT_LIMIT, np.int8))
        weight = apply("Transpose", weight, perm=[1, 0, 2])
    else:
        weight = constant(np.round(matrix / steps), np.int8)
    inputs = [apply("Concat", *parts, axis=2), weight, one, constant(steps, np.float32), zero]
    return [*nodes, helper.make_node(_INT8_PRODUCT, inputs, node.output, domain="com.microsoft")]


def _with_biases(nodes: list[onnx.NodeProto], constants: Arrays) -> list[onnx.NodeProto]:
    """A product adds its layer's bias as it writes its result, which saves a pass over it."""
    uses = Counter(name for node in nodes for name in node.input)
    products = {node.output[0]: node for node in nodes if node.op_type == _INT8_PRODUCT and uses[node.output[0]] == 1}
    kept = []
    for node in nodes:
        product = products.get(node.input[0]) if node.op_type == "Add" else None
        if product and np.shape(constants.get(node.input[1], 0)) == constants[product.input[3]].shape:
            product.input.extend(["", node.input[1]])
            product.output[0] = node.output[0]
        else:
            kept.append(node)
    return kept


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
