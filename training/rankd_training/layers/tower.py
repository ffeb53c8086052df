"""An MLP over some tensors of each side, and the dense inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.mlp import MLP, DiceLayer, ReluLayer
from rankd_training.layers.shapes import reshape
from rankd_training.layers.terms import SplitLinear


class Tower(nn.Module):
    def __init__(
        self, sizes: Sizes, shared: int, own: int, hidden: Sequence[int], dropout: float, *, dice: bool = False
    ) -> None:
        """`shared` and `own` are the widths of the two sides' inputs, flattened."""
        super().__init__()
        self.first = SplitLinear(shared + sizes.user_dense, own + sizes.item_dense, hidden[0])
        self.mlp = MLP(hidden, DiceLayer if dice else ReluLayer, dropout)

    def forward(self, fields: Fields, shared: Sequence[Tensor], own: Sequence[Tensor]) -> Tensor:
        """Logits [B, N], from tensors [B, 1, …] and [B, N, …]."""
        user, item = (
            torch.cat([*(reshape(x, 0, 0, -1) for x in parts), dense], 2)
            for parts, dense in ((shared, fields.user_dense), (own, fields.item_dense))
        )
        logits: Tensor = self.mlp(self.first(user, item), fields.mask)
        return logits
