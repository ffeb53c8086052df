"""AFM (Xiao et al. 2017) is a factorisation machine whose pairs of fields are weighted by attention."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairBlock, elementwise, tiled
from rankd_training.layers.shapes import join, total
from rankd_training.layers.terms import weights
from rankd_training.models.network import OverFields, ShallowConfig


class AFM(OverFields):
    """The logit is `linear + P · pᵀ Σ a_ij z_ij`, with `z_ij = e_i ⊙ e_j` and `a = softmax(hᵀ ReLU(W z + b))`.

    With the factor P, the number of pairs, even attention gives FM's sum. The paper leaves that factor to `p`, which is
    slow to grow so far.
    """

    class Config(ShallowConfig):
        pair_attention: PositiveInt = 16
        """The number of hidden units of the attention network that weighs the pairs of fields."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.pairs = FieldPairs(self.users, self.items)
        self.weight = weights(sizes.dim, config.pair_attention, fan_in=sizes.dim)
        self.bias = nn.Parameter(torch.zeros(config.pair_attention))
        self.h = weights(config.pair_attention, 1, fan_in=config.pair_attention)
        self.p = nn.Parameter(torch.ones(sizes.dim, 1))

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        user_pairs, item_pairs = self.pairs.map(user, item, self._score_and_value)
        pairs = tiled(user_pairs[0], join(item_pairs, 2)) if user_pairs else join(item_pairs, 2)
        attention = pairs[:, :, :, 0].softmax(2)
        return total(attention * pairs[:, :, :, 1]) * len(self.pairs.pairs)

    def _score_and_value(self, block: PairBlock) -> Tensor:
        """Return each pair's attention score and its `pᵀ z`, of shape [B, 1 or N, P, 2]."""
        z = elementwise(block)
        return torch.cat([torch.relu(z @ self.weight + self.bias) @ self.h, z @ self.p], 3)
