"""This module makes an int8 graph from a float32 one, by static post-training quantisation of its large MatMuls.

A real number x is stored as the byte `round(x / scale) + zero_point`. A layer `y = x @ W` becomes

    y = ((bytes of x − zero_point) @ (bytes of W)) · column_scales

- An input's scale is fixed at export, from calibration batches. Dynamic quantisation would take it from each request,
  and a score would then depend on the other candidates.
- The inputs' scales are multiplied into W before W is rounded. Each part of a concatenated input can therefore have its
  own scale, although the operator takes only one.
- W has a scale for each output column, and its bytes stay within ±64. Processors without VNNI add two products in 16
  bits, and that sum cannot saturate, because 2 · 255 · 64 < 2^15.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rankd.bundles.graph import Graph
from rankd.features.encoder import Inputs
from rankd_training.export.matmuls import Constants, LargeMatMul, WeightFold, find_large_matmuls
from rankd_training.export.onnx_graph import needed, optimised

WEIGHT_LIMIT = 64
_ROWS_PER_BATCH = 256  # calibration keeps this many rows of each tensor from each batch
_TINY = 1e-30  # the least range of weights, so that weights which are all zero still get a scale
_UNIT_SCALE = np.float32(1)
_SIGNED_ZERO_POINT = np.uint8(128)  # the zero point of a tensor that has negative values

_ONNXRUNTIME_DOMAIN = "com.microsoft"  # the operators that onnxruntime adds to the standard ones
_INT8_MATMUL = "MatMulIntegerToFloat"  # its inputs are x, W, x's scale, W's scales, x's zero point, W's, and a bias
_COLUMN_SCALES_INPUT = 3

_Activations = dict[str, NDArray[np.float32]]  # a sample [rows, last axis] of each tensor's values, by its name


def quantise(model: onnx.ModelProto, table: NDArray[np.float32], batches: Iterable[Inputs]) -> onnx.ModelProto | None:
    """Return the int8 graph, or None if no layer is large enough to gain. `batches` are the calibration data."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    matmuls = find_large_matmuls(model.graph, constants)
    if not matmuls:
        return None
    calibrated = sorted({name for matmul in matmuls.values() for name in matmul.calibrated_tensors()})
    activations = _sample_activations(model, calibrated, table, batches)
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        matmul = matmuls.get(node.output[0])
        nodes += [node] if matmul is None else _quantise_matmul(node, matmul, activations, constants)
    return optimised(_assemble(model, nodes, constants), fused=True)


def _sample_activations(
    model: onnx.ModelProto, names: list[str], table: NDArray[np.float32], batches: Iterable[Inputs]
) -> _Activations:
    """Run the float32 graph on the batches, and keep a random sample of the values of each named tensor."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    graph = Graph(exposed.SerializeToString(), table)
    random = np.random.default_rng(0)
    samples: dict[str, list[NDArray[np.float32]]] = {name: [] for name in names}
    for inputs in batches:
        for name, values in zip(names, graph.run(names, inputs), strict=True):
            rows = values.reshape(-1, values.shape[-1])
            samples[name].append(rows[random.permutation(len(rows))[:_ROWS_PER_BATCH]])
    return {name: np.concatenate(parts) for name, parts in samples.items()}


def _input_scale(values: NDArray[np.float32], zero_point: np.uint8) -> np.float32:
    """Choose the scale that quantises these values with the least squared error.

    The search starts from the scale that covers the largest value, and goes down. Products of embeddings have long
    tails, and clipping those leaves finer steps for all the other values.
    """
    lowest, highest = -int(zero_point), 255 - int(zero_point)

    def squared_error(scale: float) -> float:
        return float(np.square(np.round(values / scale).clip(lowest, highest) * scale - values).sum())

    covering = max(float(np.abs(values).max()), 1e-12) / highest
    return np.float32(min((covering * 0.8**k for k in range(10)), key=squared_error))


def _column_scales(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the scales [out] that bring the largest weight of each column of [rows, out] to WEIGHT_LIMIT."""
    scales: NDArray[np.float32] = np.maximum(np.abs(weights).max(axis=0), _TINY, dtype=np.float32) / WEIGHT_LIMIT
    return scales


class _NodeBuilder:
    """Collects the nodes that replace one MatMul, and adds their constants to the graph's."""

    def __init__(self, prefix: str, constants: Constants) -> None:
        self._prefix = prefix
        self._constants = constants
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input is a tensor's name, or else a constant's value."""
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        output = f"{self._prefix}.step{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def concatenate(self, names: list[str], axis: int) -> str:
        return names[0] if len(names) == 1 else self.add("Concat", *names, axis=axis)

    def _add_constant(self, value: Any) -> str:
        name = f"{self._prefix}.constant{len(self._constants)}"
        self._constants[name] = np.asarray(value)
        return name


def _quantise_matmul(
    node: onnx.NodeProto, matmul: LargeMatMul, activations: _Activations, constants: Constants
) -> list[onnx.NodeProto]:
    """Return the nodes that compute this MatMul's output in int8."""
    builder = _NodeBuilder(node.output[0], constants)
    samples = [activations[part] for part in matmul.parts]
    zero_point = _SIGNED_ZERO_POINT if any(sample.min() < 0 for sample in samples) else np.uint8(0)
    input_scales = [_input_scale(sample, zero_point) for sample in samples]
    parts = [
        builder.add("QuantizeLinear", part, scale, zero_point)
        for part, scale in zip(matmul.parts, input_scales, strict=True)
    ]

    weights: str | NDArray[np.int8]
    if matmul.folds:
        weights, column_scales = _quantise_folded_weights(builder, matmul.folds, input_scales, activations)
    else:
        row_scales = np.repeat(input_scales, [sample.shape[1] for sample in samples])
        scaled = constants[node.input[1]] * row_scales[:, None]
        column_scales = _column_scales(scaled)
        weights = np.round(scaled / column_scales).astype(np.int8)

    x = builder.concatenate(parts, axis=2)
    builder.add(_INT8_MATMUL, x, weights, _UNIT_SCALE, column_scales, zero_point, domain=_ONNXRUNTIME_DOMAIN)
    builder.nodes[-1].output[0] = node.output[0]  # so that the MatMul's readers now read this node
    return builder.nodes


def _quantise_folded_weights(
    builder: _NodeBuilder, folds: list[WeightFold], input_scales: list[np.float32], activations: _Activations
) -> tuple[str, NDArray[np.float32]]:
    """Add the nodes that compute a request's weights as int8. Return that tensor's name and its column scales.

    The scales come from the weights that the calibration requests had. Another request's may be larger, so the graph
    clips them.
    """
    scaled_folds = list(zip(folds, input_scales, strict=True))
    column_scales = _column_scales(np.concatenate([activations[fold.result] * scale for fold, scale in scaled_folds]))
    blocks = [_quantise_fold(builder, fold, scale / column_scales, activations) for fold, scale in scaled_folds]
    limits = _SIGNED_ZERO_POINT - WEIGHT_LIMIT, _SIGNED_ZERO_POINT + WEIGHT_LIMIT
    clipped = builder.add("Clip", builder.concatenate(blocks, axis=1), *limits)
    # The subtraction wraps around in uint8, which leaves the two's complement that the cast reads as int8.
    centred = builder.add("Sub", clipped, _SIGNED_ZERO_POINT)
    return builder.add("Cast", centred, to=onnx.TensorProto.INT8), column_scales


def _quantise_fold(
    builder: _NodeBuilder, fold: WeightFold, column_factors: NDArray[np.float32], activations: _Activations
) -> str:
    """Add the nodes that compute one fold in int8, and return the name of its result, which is uint8 around 128.

    `column_factors` [out] take the float32 fold's result to the units of the int8 weights.

    The fold's K products run as one 1×1 convolution with K groups. onnxruntime packs a convolution's weights once,
    whereas a batched MatMul packs them again in every run.
    """
    stack = fold.stack * column_factors
    groups, group_width, _ = stack.shape
    kernel_scale = np.float32(np.abs(stack).max(initial=_TINY) / WEIGHT_LIMIT)
    kernel = np.round(stack / kernel_scale).astype(np.int8).transpose(0, 2, 1).reshape(-1, group_width, 1)

    user_scale = _input_scale(activations[fold.user_side], _SIGNED_ZERO_POINT)
    user = builder.add("QuantizeLinear", fold.user_side, user_scale, _SIGNED_ZERO_POINT)  # [K, B·R, S]
    user = builder.add("Transpose", user, perm=[1, 0, 2])
    user = builder.add("Reshape", user, [1, -1, groups * group_width])  # one signal of length B·R, with K·S channels

    folded = builder.add(
        "QLinearConv",
        *(user, user_scale, _SIGNED_ZERO_POINT),
        *(kernel, kernel_scale, np.int8(0)),
        *(_UNIT_SCALE, _SIGNED_ZERO_POINT),  # the output's scale and zero point
        group=groups,
        channels_last=1,
        domain=_ONNXRUNTIME_DOMAIN,
    )
    return builder.add("Reshape", folded, fold.result_shape)


def _assemble(original: onnx.ModelProto, nodes: list[onnx.NodeProto], constants: Constants) -> onnx.ModelProto:
    """Make a model of these nodes, without the float32 nodes and weights that nothing reads any longer."""
    nodes, used = needed(nodes, (output.name for output in original.graph.output))
    graph = helper.make_graph(
        _fuse_biases(nodes, constants),
        "int8",
        original.graph.input,
        original.graph.output,
        [numpy_helper.from_array(value, name) for name, value in constants.items() if name in used],
    )
    opsets = {opset.domain: opset for opset in original.opset_import if not opset.domain}
    opsets[_ONNXRUNTIME_DOMAIN] = helper.make_opsetid(_ONNXRUNTIME_DOMAIN, 1)
    return helper.make_model(graph, opset_imports=opsets.values(), ir_version=original.ir_version)


def _fuse_biases(nodes: list[onnx.NodeProto], constants: Constants) -> list[onnx.NodeProto]:
    """Merge each int8 MatMul with the Add of a constant bias that follows it, if nothing else reads its output.

    The MatMul then adds the bias as it writes its result, which saves a pass over that result.
    """
    readers = Counter(name for node in nodes for name in node.input)
    fusable = {node.output[0]: node for node in nodes if node.op_type == _INT8_MATMUL and readers[node.output[0]] == 1}
    kept = []
    for node in nodes:
        if node.op_type == "Add" and node.input[0] in fusable and node.input[1] in constants:
            matmul, bias = fusable[node.input[0]], node.input[1]
            if constants[bias].shape == constants[matmul.input[_COLUMN_SCALES_INPUT]].shape:
                matmul.input.extend(["", bias])  # the empty name leaves out the weights' zero point
                matmul.output[0] = node.output[0]
                continue
        kept.append(node)
    return kept
