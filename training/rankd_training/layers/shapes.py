"""Reshaping that exports as one node."""

from collections.abc import Callable
from typing import Any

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


def join(parts: list[Tensor], axis: int) -> Tensor:
    """torch.cat without the copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
