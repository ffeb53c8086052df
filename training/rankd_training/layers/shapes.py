"""Reshaping, summing and selecting, in fewer operations than torch or its ONNX exporter would use."""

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
    """Reshape as ONNX does, where a 0 keeps that axis's size. The exporter would take a dozen nodes for that."""
    apply: Callable[..., Tensor] = _Reshape.apply if torch.onnx.is_in_onnx_export() else _reshape
    return apply(x, shape)


def identity(size: int, like: Tensor) -> Tensor:
    """Return an identity matrix that exports as a constant. torch.eye would export as a node."""
    return torch.tensor(np.eye(size), dtype=like.dtype)


def total(x: Tensor) -> Tensor:
    """Sum over the last axis, which must have a fixed size.

    It exports as a product: onnxruntime's sum rounds by a row's address, so equal candidates would not tie.
    """
    if not torch.onnx.is_in_onnx_export():
        return x.sum(-1)
    return reshape(x @ torch.tensor(np.ones((int(x.shape[-1]), 1)), dtype=x.dtype), *[0] * (x.ndim - 2), -1)


def join(parts: list[Tensor], axis: int) -> Tensor:
    """Concatenate as torch.cat does, but without copying a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


class _Picked(torch.autograd.Function):
    """index_select for distinct rows, whose gradients can be copied back instead of added up."""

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
    """Select rows by an ascending index without repeats. Its backward pass is faster than index_select's."""
    apply: Callable[..., Tensor] = _Picked.apply
    return x if len(index) == len(x) else apply(x, index)
