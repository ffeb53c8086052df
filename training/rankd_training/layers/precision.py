"""Mixed precision runs the heavy steps of training in bfloat16. Weights, and all that is served, stay in float32.

Layers convert their inputs explicitly, because torch's autocast would leave element-wise products in float32 and would
round the logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_bfloat16_enabled = ContextVar("bfloat16_enabled", default=False)


@contextmanager
def bfloat16_products(on: bool) -> Iterator[None]:
    """Turn mixed precision on or off for the forward passes inside the block."""
    token = _bfloat16_enabled.set(on)
    try:
        yield
    finally:
        _bfloat16_enabled.reset(token)


def to_bfloat16(x: Tensor) -> Tensor:
    """Convert to bfloat16 while mixed precision is on. Otherwise return the tensor as it is."""
    return x.to(torch.bfloat16) if _bfloat16_enabled.get() else x


def cast_like(x: Tensor, other: Tensor) -> Tensor:
    """Return `x` in the dtype of `other`. If it has that already, an export gets no Cast node."""
    return x if x.dtype == other.dtype else x.to(other.dtype)
