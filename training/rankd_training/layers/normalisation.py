"""Batch normalisation here leaves padding out of its statistics, and the Dice activation builds on it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from rankd_training.layers.precision import cast_like
from rankd_training.layers.shapes import picked

_MOMENTUM = 0.1
_EPSILON = 1e-5


class BatchNorm(nn.Module):
    """Normalises each of C channels. Training uses the batch's statistics, and inference their moving averages."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def affine(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that normalise by the moving statistics."""
        scale = self.weight / (self.variance + _EPSILON).sqrt()
        return scale, self.bias - self.mean * scale

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalise `x` […, C]. `mask` has its other axes, and is 0 for padding."""
        if self.training:
            rows = x.flatten(0, -2)
            real = None if mask is None or bool(mask.all()) else mask.flatten().nonzero().squeeze(1)
            real_rows = rows if real is None else picked(rows, real)
            if len(real_rows) > 1:  # A single row has no variance, so it takes the moving statistics.
                normalised = self.unmasked(real_rows)
                if real is not None:
                    normalised = torch.zeros_like(rows).index_copy_(0, real, normalised)
                return normalised.view_as(x)
        scale, shift = self.affine()
        return x * cast_like(scale, x) + cast_like(shift, x)

    def unmasked(self, x: Tensor) -> Tensor:
        """Normalise [rows, C] or [rows, C, ·], which has no padding, with torch's kernel that takes one pass."""
        use_batch = self.training and len(x) > 1
        return batch_norm(x, self.mean, self.variance, self.weight, self.bias, use_batch, _MOMENTUM, _EPSILON)


class Dice(nn.Module):
    """DIN's activation (Zhou et al. 2018) is `p·s + (1 − p)·α·s`, with `p = σ(BN(s))`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = BatchNorm(width)
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, s: Tensor, mask: Tensor | None = None) -> Tensor:
        p = torch.sigmoid(self.norm(s, mask))
        alpha = cast_like(self.alpha, s)
        return s * (alpha + (1 - alpha) * p)

    def weighted_sum(self, s: Tensor, weight: Tensor) -> Tensor:
        """Return `weight · Dice(s)` over the channels of `s` [rows, C] or [rows, C, ·], for `weight` [1, C].

        α is moved into the weights, which saves three passes over `s`.
        """

        def dot(weight: Tensor, x: Tensor) -> Tensor:
            return x @ cast_like(weight[0], x) if x.ndim == 2 else weight @ x

        return dot(weight * self.alpha, s) + dot(weight * (1 - self.alpha), s * self.norm.unmasked(s).sigmoid())
