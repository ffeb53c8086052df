"""bfloat16 for the heavy steps of training. Weights, and all that is served, stay in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_halving = ContextVar("halving", default=False)


@contextmanager
def bfloat16_products(on: bool) -> Iterator[None]:
    token = _halving.set(on)
    try:
        yield
    finally:
        _halving.reset(token)


def to_bfloat16(x: Tensor) -> Tensor:
    """Layers ask for it by name: autocast would leave element-wise products in float32, and round the logits."""
    return x.to(torch.bfloat16) if _halving.get() else x


def like(x: Tensor, other: Tensor) -> Tensor:
    return x if x.dtype == other.dtype else x.to(other.dtype)
