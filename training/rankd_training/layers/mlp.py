"""The MLP on top of a network."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rankd_training.layers.normalisation import BatchNorm, Dice
from rankd_training.layers.precision import like
from rankd_training.layers.taps import Tap
from rankd_training.layers.terms import Term, Terms, weights


class ReluLayer(nn.Module):
    """`ReLU(BN(Σ terms))`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = BatchNorm(width)

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        if self.training:
            return torch.relu(self.norm(terms.total(None), mask))
        scale, shift = self.norm.affine()
        return torch.relu(terms.total(shift, scale))


class DiceLayer(nn.Module):
    """`Dice(Σ terms + b)`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dice, self.bias = Dice(width), nn.Parameter(torch.zeros(width))

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        activated: Tensor = self.dice(terms.total(self.bias), mask)
        return activated


class Dropout(nn.Module):
    """It cuts eight draws from each random number: torch's own spends a tenth of a training step on drawing."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.dropped = min(255, round(rate * 256))  # of 256

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.dropped:
            return x
        draws = x.new_empty(x.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
        kept = (draws[: x.numel()].view(x.shape).to(x.dtype).sub_(self.dropped - 1)).clamp_(0, 1)
        return x * kept.mul_(256 / (256 - self.dropped))


class MLP(nn.Module):
    """The model supplies the terms of the first layer, which is where a request's candidates share work."""

    def __init__(self, hidden: Sequence[int], layer: type[ReluLayer | DiceLayer], dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width) for width in hidden)
        self.weights = nn.ParameterList(weights(a, b, fan_in=a) for a, b in pairwise([*hidden, 1]))
        self.bias, self.dropout = nn.Parameter(torch.zeros(1)), Dropout(dropout)
        self.top = Tap("hidden")

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        """Logits [B, N]."""
        for layer, weight in zip(self.layers, self.weights, strict=True):
            terms = Terms(item=(Term(self.dropout(layer(terms, mask)), weight),))
        ((x, weight),) = terms.item
        logits: Tensor = (self.top(like(x, weight)) @ weight).squeeze(2) + self.bias
        return logits
