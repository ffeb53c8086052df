"""Batch normalisation that leaves padding out of its statistics, and Dice on top of it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from rankd_training.layers.precision import like
from rankd_training.layers.shapes import picked

_MOMENTUM, _EPSILON = 0.1, 1e-5


class BatchNorm(nn.Module):
    """Over the last axis. A mask has the other axes, and is 0 for padding."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def affine(self) -> tuple[Tensor, Tensor]:
        """The scale and the shift that normalise by the moving statistics."""
        scale = self.weight / (self.variance + _EPSILON).sqrt()
        return scale, self.bias - self.mean * scale

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.training:
            rows = x.flatten(0, -2)
            real = None if mask is None or bool(mask.all()) else mask.flatten().nonzero().squeeze(1)
            if len(some := rows if real is None else picked(rows, real)) > 1:
                some = self.second_axis(some)
                return (some if real is None else torch.zeros_like(rows).index_copy_(0, real, some)).view_as(x)
        scale, shift = self.affine()
        return x * like(scale, x) + like(shift, x)

    def second_axis(self, x: Tensor) -> Tensor:
        """In one pass."""
        learning = self.training and len(x) > 1
        return batch_norm(x, self.mean, self.variance, self.weight, self.bias, learning, _MOMENTUM, _EPSILON)


class Dice(nn.Module):
    """Zhou et al. 2018: `p·s + (1 − p)·α·s` with `p = σ(BN(s))`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.alpha = BatchNorm(width), nn.Parameter(torch.zeros(width))

    def forward(self, s: Tensor, mask: Tensor | None = None) -> Tensor:
        p, alpha = torch.sigmoid(self.norm(s, mask)), like(self.alpha, s)
        return s * (alpha + (1 - alpha) * p)

    def summed(self, s: Tensor, weight: Tensor) -> Tensor:
        """`weight · Dice(s)` over the channels of [n, C] or [n, C, ·], with α in the weights: three passes fewer."""

        def dot(weight: Tensor, x: Tensor) -> Tensor:
            return x @ like(weight[0], x) if x.ndim == 2 else weight @ x

        return dot(weight * self.alpha, s) + dot(weight * (1 - self.alpha), s * self.norm.second_axis(s).sigmoid())
