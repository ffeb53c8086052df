"""A tower is the deep part of a model: an MLP over some tensors of each side, and over the dense inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.mlp import MLP, DiceLayer, ReluLayer
from rankd_training.layers.shapes import reshape
from rankd_training.layers.terms import SplitLinear


class Tower(nn.Module):
    """An MLP whose first layer reads the user side once a request. Its activation is Dice, or else ReLU."""

    def __init__(
        self, sizes: Sizes, user: int, item: int, hidden: Sequence[int], dropout: float, *, dice: bool = False
    ) -> None:
        """`user` and `item` are the flattened widths of the two sides' tensors, without the dense inputs."""
        super().__init__()
        self.first = SplitLinear(user + sizes.user_dense, item + sizes.item_dense, hidden[0])
        self.mlp = MLP(hidden, DiceLayer if dice else ReluLayer, dropout)

    def forward(self, fields: Fields, user: Sequence[Tensor], item: Sequence[Tensor]) -> Tensor:
        """Return logits [B, N], from the `user` tensors [B, 1, …] and the `item` tensors [B, N, …]."""
        terms = self.first(_flattened(user, fields.user_dense), _flattened(item, fields.item_dense))
        logits: Tensor = self.mlp(terms, fields.mask)
        return logits


def _flattened(parts: Sequence[Tensor], dense: Tensor) -> Tensor:
    return torch.cat([*(reshape(part, 0, 0, -1) for part in parts), dense], 2)
