"""This module has the MLP that turns a network's features into a logit, with its hidden layers and dropout."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rankd_training.layers.hooks import HookPoint
from rankd_training.layers.normalisation import BatchNorm, Dice
from rankd_training.layers.precision import cast_like
from rankd_training.layers.terms import Term, Terms, weights


class ReluLayer(nn.Module):
    """The hidden layer `ReLU(BN(Σ terms))`. At inference, the normalisation is folded into the weights and bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = BatchNorm(width)

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        if self.training:
            return torch.relu(self.norm(terms.total(None), mask))
        scale, shift = self.norm.affine()
        return torch.relu(terms.total(shift, scale))


class DiceLayer(nn.Module):
    """The hidden layer `Dice(Σ terms + b)`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dice = Dice(width)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        activated: Tensor = self.dice(terms.total(self.bias), mask)
        return activated


class Dropout(nn.Module):
    """Dropout that spends one random byte on each unit, so its rate is a multiple of 1/256.

    Each 64-bit random number gives eight draws. torch's own dropout spends a tenth of a training step on drawing.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.threshold = min(255, round(rate * 256))  # A unit is dropped if its byte is less than this.

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.threshold:
            return x
        random_bytes = x.new_empty(x.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
        draws = random_bytes[: x.numel()].view(x.shape).to(x.dtype)
        kept = draws.sub_(self.threshold - 1).clamp_(0, 1)  # `draws >= threshold`, computed in place
        return x * kept.mul_(256 / (256 - self.threshold))


class MLP(nn.Module):
    """Hidden layers of the widths `hidden`, and then one output.

    The caller holds the first layer's weights and supplies its terms, because that layer is where a request's
    candidates share work.
    """

    def __init__(self, hidden: Sequence[int], layer: type[ReluLayer | DiceLayer], dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width) for width in hidden)
        self.weights = nn.ParameterList(weights(a, b, fan_in=a) for a, b in pairwise([*hidden, 1]))
        self.bias = nn.Parameter(torch.zeros(1))
        self.dropout = Dropout(dropout)
        self.top = HookPoint("hidden")

    def forward(self, terms: Terms, mask: Tensor | None) -> Tensor:
        """Return logits [B, N]. `mask` [B, N] is 0 for the candidates that are padding."""
        for layer, weight in zip(self.layers, self.weights, strict=True):
            terms = Terms(item=(Term(self.dropout(layer(terms, mask)), weight),))
        x, weight = terms.item[0]  # The output layer stays in float32, so that the logits are not rounded.
        logits: Tensor = (self.top(cast_like(x, weight)) @ weight).squeeze(2) + self.bias
        return logits
