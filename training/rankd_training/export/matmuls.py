"""This module finds the MatMul nodes of a float32 graph that are large enough to gain from int8.

There are two kinds:

- A MatMul with *fixed* weights is an ordinary linear layer, whose matrix is a constant of the graph.
- A MatMul with *folded* weights has a matrix that the graph computes once a request, by multiplying the user side into
  a stack of constant weights. `layers.terms.Product` explains why.

Either kind may read a concatenation of several tensors. Those parts can differ greatly in size, so they are listed
apart, and each gets a scale of its own.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

# A MatMul is quantised if its matrix has at least this many entries.
MIN_WEIGHTS = 12_000  # With fewer, quantising the input costs more than the int8 product saves.
MIN_WEIGHTS_PER_REQUEST = 100_000  # A product that runs once a request gains only by taking less of the CPU's cache.
MIN_WEIGHTS_FOLDED = 50_000  # Folded weights have to be quantised again for each request.

Constants = dict[str, NDArray[Any]]  # the graph's initializers, by name
_Producers = dict[str, onnx.NodeProto]  # the node that computes each tensor


class WeightFold(NamedTuple):
    """The nodes with which `Product.folded` computes a request's weights, in that class's shape letters."""

    user_side: str  # the name of the tensor [K, B·R, S] that is multiplied into the stack
    stack: NDArray[np.float32]  # the constant weights [K, S, out]
    result: str  # the name of the folded weights [B, R·K, out]
    result_shape: NDArray[np.int64]  # that shape, as the graph's Reshape node is given it


class LargeMatMul(NamedTuple):
    """A MatMul that is to be quantised."""

    parts: list[str]  # the names of the tensors that its input is concatenated from
    folds: list[WeightFold]  # the weights of each part; empty if the weights are fixed

    def calibrated_tensors(self) -> list[str]:
        """Name the tensors whose ranges must be known to quantise this MatMul."""
        return self.parts + [name for fold in self.folds for name in (fold.user_side, fold.result)]


def find_large_matmuls(graph: onnx.GraphProto, constants: Constants) -> dict[str, LargeMatMul]:
    """Return the MatMuls that are worth quantising, by the name of their output."""
    producers = {name: node for node in graph.node for name in node.output}
    per_candidate = _per_candidate_tensors(graph)
    found = {}
    for node in graph.node:
        if node.op_type != "MatMul":
            continue
        output, weights = node.output[0], node.input[1]
        parts = _concatenated_parts(node.input[0], producers, axis=2)
        if weights in constants:
            least = MIN_WEIGHTS if output in per_candidate else MIN_WEIGHTS_PER_REQUEST
            if constants[weights].ndim == 2 and constants[weights].size >= least:
                found[output] = LargeMatMul(parts, [])
        else:
            blocks = _concatenated_parts(weights, producers, axis=1)
            folds = [fold for name in blocks if (fold := _match_fold(name, producers, constants))]
            size = sum(fold.stack.shape[0] * fold.stack.shape[2] for fold in folds)
            if len(folds) == len(parts) and size >= MIN_WEIGHTS_FOLDED:
                found[output] = LargeMatMul(parts, folds)
    return found


def _per_candidate_tensors(graph: onnx.GraphProto) -> set[str]:
    """Name the tensors that depend on an item input. All others are computed once a request."""
    names = {tensor.name for tensor in graph.input if "item." in tensor.name}
    for node in graph.node:  # ONNX lists a node after those that it reads
        if names.intersection(node.input):
            names.update(node.output)
    return names


def _concatenated_parts(name: str, producers: _Producers, axis: int) -> list[str]:
    """Name the tensors that this one is concatenated from along `axis`, or else the tensor itself."""
    node = producers.get(name)
    if node is not None and node.op_type == "Concat" and node.attribute[0].i == axis:
        return [part for joined in node.input for part in _concatenated_parts(joined, producers, axis)]
    return [name]


def _match_fold(name: str, producers: _Producers, constants: Constants) -> WeightFold | None:
    """Describe the fold that computes this tensor, or return None if it is not a result of `Product.folded`.

    In the graph, a fold is a MatMul with a constant of three axes, followed by reshapes and transposes.
    """
    node = producers.get(name)
    while node is not None and node.op_type in ("Reshape", "Transpose"):
        node = producers.get(node.input[0])
    if node is None or node.op_type != "MatMul":
        return None
    stack = constants.get(node.input[1])
    if stack is None or stack.ndim != 3:
        return None
    return WeightFold(node.input[0], stack, result=name, result_shape=constants[producers[name].input[1]])
