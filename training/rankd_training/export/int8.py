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

from rankd.bundles.graph import Graph
from rankd.features.encoder import Inputs
from rankd_training.export.onnx_graph import needed, optimised

SMALLEST = 12_000  # weights; a smaller product gains less than quantising its input costs
SMALLEST_SHARED = 100_000  # of a product that runs once a request, and so gains only in the cache that it takes
SMALLEST_FOLDED = 50_000  # these are quantised for each request
WEIGHT_LIMIT = 64
_SAMPLE = 256  # rows kept of each input from each batch
_INT8_PRODUCT, _CONTRIBUTED = "MatMulIntegerToFloat", "com.microsoft"
_ONE, _MIDDLE = np.float32(1), np.uint8(128)

Arrays = dict[str, NDArray[Any]]
Producers = dict[str, onnx.NodeProto]


class _Fold(NamedTuple):
    """Weights that a request's user side is folded into."""

    shared: str  # [K, ·, S]
    stack: NDArray[np.float32]  # [K, S, out]
    result: str
    shape: NDArray[np.int64]


class _MatMul(NamedTuple):
    """A MatMul to quantise. Each part of its input gets a scale of its own."""

    inputs: list[str]
    folds: list[_Fold]  # one for each part; none if the weights are fixed

    def observed(self) -> list[str]:
        return self.inputs + [name for fold in self.folds for name in (fold.shared, fold.result)]


def quantise(model: onnx.ModelProto, table: NDArray[np.float32], batches: Iterable[Inputs]) -> onnx.ModelProto | None:
    """None if no layer is large enough. `batches` show the range of each layer's input."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}
    own, layers = {x.name for x in model.graph.input if "item." in x.name}, {}  # what differs by candidate
    for node in model.graph.node:
        own.update(node.output if own.intersection(node.input) else ())
        if found := _product(node, producers, constants, SMALLEST if node.output[0] in own else SMALLEST_SHARED):
            layers[node.output[0]] = found
    if not layers:
        return None
    seen = _observe(model, sorted({name for layer in layers.values() for name in layer.observed()}), table, batches)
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
    opsets[_CONTRIBUTED] = helper.make_opsetid(_CONTRIBUTED, 1)
    return optimised(helper.make_model(graph, opset_imports=opsets.values(), ir_version=model.ir_version), fused=True)


def _product(node: onnx.NodeProto, producers: Producers, constants: Arrays, smallest: int) -> _MatMul | None:
    if node.op_type != "MatMul":
        return None
    inputs = _parts(node.input[0], producers, 2)
    if (weight := constants.get(node.input[1])) is not None:
        return _MatMul(inputs, []) if weight.ndim == 2 and weight.size >= smallest else None
    folds = [fold for name in _parts(node.input[1], producers, 1) if (fold := _fold(name, producers, constants))]
    size = sum(fold.stack.size // fold.stack.shape[1] for fold in folds)
    return _MatMul(inputs, folds) if size >= SMALLEST_FOLDED and len(folds) == len(inputs) else None


def _fold(name: str, producers: Producers, constants: Arrays) -> _Fold | None:
    """If the tensor is the result of `Product.folded`."""
    node = producers.get(name)
    while node is not None and node.op_type in ("Reshape", "Transpose"):
        node = producers.get(node.input[0])
    if node is None or node.op_type != "MatMul" or np.ndim(constants.get(node.input[1], 0)) != 3:
        return None
    return _Fold(node.input[0], constants[node.input[1]], name, constants[producers[name].input[1]])


def _parts(name: str, producers: Producers, axis: int) -> list[str]:
    """The tensors that this one is joined from."""
    node = producers.get(name)
    if node is not None and node.op_type == "Concat" and node.attribute[0].i == axis:
        return [part for joined in node.input for part in _parts(joined, producers, axis)]
    return [name]


class _Writer:
    """The nodes that take one MatMul's place."""

    def __init__(self, name: str, constants: Arrays) -> None:
        self._name, self._constants = name, constants
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is no name is a constant."""
        if operation == "Concat" and len(inputs) == 1:
            return str(inputs[0])
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operation, names, [f"{self._name}.step{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def _constant(self, value: Any) -> str:
        self._constants[name := f"{self._name}.constant{len(self._constants)}"] = np.asarray(value)
        return name


def _int8_product(node: onnx.NodeProto, layer: _MatMul, seen: Arrays, constants: Arrays) -> list[onnx.NodeProto]:
    write = _Writer(node.output[0], constants)
    zero = _MIDDLE if any(seen[part].min() < 0 for part in layer.inputs) else np.uint8(0)
    scales = [_input_scale(seen[part], int(zero)) for part in layer.inputs]
    parts = [write("QuantizeLinear", x, scale, zero) for x, scale in zip(layer.inputs, scales, strict=True)]
    if layer.folds:
        matrix = np.concatenate([seen[fold.result] * scale for fold, scale in zip(layer.folds, scales, strict=True)])
    else:
        matrix = constants[node.input[1]] * np.repeat(scales, [seen[part].shape[1] for part in layer.inputs])[:, None]
    steps = np.maximum(np.abs(matrix).max(axis=0), 1e-30, dtype=np.float32) / WEIGHT_LIMIT
    weight: Any = np.round(matrix / steps).astype(np.int8)
    if layer.folds:
        folded = (_int8_fold(write, fold, scale / steps, seen) for fold, scale in zip(layer.folds, scales, strict=True))
        weight = write("Clip", write("Concat", *folded, axis=1), _MIDDLE - WEIGHT_LIMIT, _MIDDLE + WEIGHT_LIMIT)
        weight = write("Cast", write("Sub", weight, _MIDDLE), to=onnx.TensorProto.INT8)
    write(_INT8_PRODUCT, write("Concat", *parts, axis=2), weight, _ONE, steps, zero, domain=_CONTRIBUTED)
    write.nodes[-1].output[0] = node.output[0]
    return write.nodes


def _int8_fold(write: _Writer, fold: _Fold, units: NDArray[np.float32], seen: Arrays) -> str:
    """As a grouped convolution: its weights are packed once, where a stack of products packs them in every run."""
    stack, scale = fold.stack * units, _input_scale(seen[fold.shared], int(_MIDDLE))
    (groups, inner, _), step = stack.shape, np.float32(np.abs(stack).max(initial=1e-30) / WEIGHT_LIMIT)
    shared = write("Transpose", write("QuantizeLinear", fold.shared, scale, _MIDDLE), perm=[1, 0, 2])
    weight = np.round(stack / step).astype(np.int8).transpose(0, 2, 1).reshape(-1, inner, 1)
    inputs = write("Reshape", shared, [1, -1, groups * inner]), scale, _MIDDLE, weight, step, np.int8(0), _ONE, _MIDDLE
    return write(
        "Reshape", write("QLinearConv", *inputs, group=groups, channels_last=1, domain=_CONTRIBUTED), fold.shape
    )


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
    graph, random = Graph(probe.SerializeToString(), table), np.random.default_rng(0)
    seen: dict[str, list[NDArray[np.float32]]] = {name: [] for name in names}
    for inputs in batches:
        for name, values in zip(names, graph.run(names, inputs), strict=True):
            rows = values.reshape(-1, values.shape[-1])
            seen[name].append(rows[random.permutation(len(rows))[:_SAMPLE]])
    return {name: np.concatenate(parts) for name, parts in seen.items()}


def _input_scale(values: NDArray[np.float32], zero_point: int) -> np.float32:
    """The scale with the least squared error: products have long tails that are best clipped."""

    def error(scale: float) -> float:
        return float(np.square(np.round(values / scale).clip(-zero_point, 255 - zero_point) * scale - values).sum())

    widest = max(float(np.abs(values).max()), 1e-12) / (255 - zero_point)
    return np.float32(min((widest * 0.8**k for k in range(10)), key=error))
