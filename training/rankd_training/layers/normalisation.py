"""Batch normalisation that leaves padding out of its statistics, and Dice on top of it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from rankd_training.layers.shapes import reshape

_MOMENTUM, _EPSILON = 0.1, 1e-5


class BatchNorm(nn.Module):
    """For inputs whose channel axis has `trailing` axes after it. A mask has the other axes, and is 0 for padding."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, trailing: int = 0) -> None:
        super().__init__()
        self.axis, self.shape = -1 - trailing, (width, *[1] * trailing)
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the shift that normalise by these statistics."""
        scale = self.weight / (variance + _EPSILON).sqrt()
        return scale.view(self.shape), (self.bias - mean * scale).view(self.shape)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.training:
            last = x.movedim(self.axis, -1)
            rows = last.flatten(0, -2)
            real = None if mask is None or bool(mask.all()) else mask.flatten().nonzero().squeeze(1)
            if len(some := rows if real is None else rows.index_select(0, real)) > 1:
                some = batch_norm(some, self.mean, self.variance, self.weight, self.bias, True, _MOMENTUM, _EPSILON)
                rows = some if real is None else torch.zeros_like(rows).index_copy_(0, real, some)
                return rows.view_as(last).movedim(-1, self.axis)
        elif self.axis == 1 - x.ndim:  # one pass, but only with the channel second
            return batch_norm(x, self.mean, self.variance, self.weight, self.bias, False, _MOMENTUM, _EPSILON)
        scale, shift = self.affine(self.mean, self.variance)
        return x * scale + shift


class Dice(nn.Module):
    """Zhou et al. 2018: `p·s + (1 − p)·α·s` with `p = σ(BN(s))`."""

    def __init__(self, width: int, trailing: int = 0) -> None:
        super().__init__()
        self.norm = BatchNorm(width, trailing)
        self.alpha = nn.Parameter(torch.zeros(self.norm.shape))

    def forward(self, s: Tensor, mask: Tensor | None = None) -> Tensor:
        p = torch.sigmoid(self.norm(s, mask))
        return s * (self.alpha + (1 - self.alpha) * p)

    def summed(self, s: Tensor, weight: Tensor) -> Tensor:
        """`weight · Dice(s)` over the channels of [B, C, …], with α in the weights: three passes over `s` fewer."""
        alpha, gated = self.alpha.view(1, -1), s * torch.sigmoid(self.norm(s))

        def dot(weight: Tensor, x: Tensor) -> Tensor:
            return x.flatten(1) @ weight[0] if self.training else weight @ reshape(x, 0, 0, -1)

        return dot(weight * alpha, s) + dot(weight * (1 - alpha), gated)
