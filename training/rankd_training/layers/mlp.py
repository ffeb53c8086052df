"""The MLP on top of a network."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rankd_training.layers.normalisation import BatchNorm, Dice
from rankd_training.layers.terms import Term, Terms, weights


class ReluLayer(nn.Module):
    """`ReLU(BN(Σ terms))`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = BatchNorm(width)

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        if self.training:
            return torch.relu(self.norm(terms.total(torch.zeros_like(self.norm.bias)), mask))
        scale, shift = self.norm.affine(self.norm.mean, self.norm.variance)
        return torch.relu(terms.total(shift, scale))


class DiceLayer(nn.Module):
    """`Dice(Σ terms + b)`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dice, self.bias = Dice(width), nn.Parameter(torch.zeros(width))

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        activated: Tensor = self.dice(terms.total(self.bias), mask)
        return activated


class MLP(nn.Module):
    """The model supplies the terms of the first layer, which is where a request's candidates share work."""

    def __init__(self, hidden: Sequence[int], layer: type[ReluLayer | DiceLayer], dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width) for width in hidden)
        self.weights = nn.ParameterList(weights(a, b, fan_in=a) for a, b in pairwise([*hidden, 1]))
        self.bias, self.dropout = nn.Parameter(torch.zeros(1)), nn.Dropout(dropout)

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        """Logits [B, N]."""
        for layer, weight in zip(self.layers, self.weights, strict=True):
            terms = Terms(item=(Term(self.dropout(layer(terms, mask)), weight),))
        ((x, weight),) = terms.item
        return (x @ weight).squeeze(2) + self.bias
