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
    class Config(ShallowConfig):
        pair_attention: PositiveInt = 16
        """The number of hidden units of the attention network that weighs the pairs of fields."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.pairs, width = FieldPairs(self.users, self.items), config.pair_attention
        self.weight, self.bias = weights(sizes.dim, width, fan_in=sizes.dim), nn.Parameter(torch.zeros(width))
        self.h = weights(width, 1, fan_in=width)
        self.p = nn.Parameter(torch.ones(sizes.dim, 1))

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        shared, own = self.pairs.map(user, item, self._score_and_value)
        found = tiled(shared[0], join(own, 2)) if shared else join(own, 2)
        # With the factor, even attention gives FM's sum. The paper leaves it to `p`, which is slow to grow that far.
        return total(found[:, :, :, 0].softmax(2) * found[:, :, :, 1]) * len(self.pairs.pairs)

    def _score_and_value(self, block: PairBlock) -> Tensor:
        z = elementwise(block)
        return torch.cat([torch.relu(z @ self.weight + self.bias) @ self.h, z @ self.p], 3)
