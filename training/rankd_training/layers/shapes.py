"""Moving values about, in fewer steps than torch or its exporter would take."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Reshape(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return _reshape(x, shape)

    @staticmethod
    def symbolic(graph: Any, x: Any, shape: tuple[int, ...]) -> Any:
        return graph.op("Reshape", x, graph.op("Constant", value_t=torch.tensor(shape)))


def _reshape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def reshape(x: Tensor, *shape: int) -> Tensor:
    """As in ONNX, a 0 keeps that axis's size. The exporter would otherwise compute each shape in a dozen nodes."""
    apply: Callable[..., Tensor] = _Reshape.apply if torch.onnx.is_in_onnx_export() else _reshape
    return apply(x, shape)


def identity(size: int, like: Tensor) -> Tensor:
    """A constant of the graph. torch.eye would export as a node."""
    return torch.tensor(np.eye(size), dtype=like.dtype)


def total(x: Tensor) -> Tensor:
    """The sum over a last axis of fixed size.

    It exports as a product: onnxruntime's sum rounds by a row's address, so equal candidates would not tie.
    """
    if not torch.onnx.is_in_onnx_export():
        return x.sum(-1)
    return reshape(x @ torch.tensor(np.ones((int(x.shape[-1]), 1)), dtype=x.dtype), *[0] * (x.ndim - 2), -1)


def join(parts: list[Tensor], axis: int) -> Tensor:
    """torch.cat without the copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


class _Picked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, index: Tensor) -> Tensor:
        context.index, context.shape = index, x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        spread = torch.cat([gradient, gradient.new_zeros(1, *gradient.shape[1:])])
        places = context.index.new_full([context.shape[0]], len(gradient))
        return spread.index_select(
            0, places.index_copy_(0, context.index, torch.arange(len(gradient), device=places.device))
        ), None


def picked(x: Tensor, index: Tensor) -> Tensor:
    """Some rows, in order and each once. Their gradients are copied back: torch would add them up, which is slow."""
    apply: Callable[..., Tensor] = _Picked.apply
    return x if len(index) == len(x) else apply(x, index)
