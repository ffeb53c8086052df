"""DIN (Zhou et al. 2018): an MLP with Dice over the fields and the history as the candidate attends to it."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from rankd_training.layers.attention import Attention
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.mlp import MLP, DiceLayer
from rankd_training.layers.shapes import reshape
from rankd_training.layers.terms import SplitLinear
from rankd_training.models.network import Network, NetworkConfig, Rate, Widths


class DIN(Network):
    class Config(NetworkConfig):
        hidden: Widths = (200, 80)
        dropout: Rate = 0.1
        attention: PositiveInt = 36

        def needs_history(self) -> bool:
            return True

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        user = sizes.user * sizes.dim + sizes.user_dense
        item = (sizes.item + sizes.history_fields) * sizes.dim + sizes.item_dense
        self.attention = Attention(sizes.history_fields * sizes.dim, config.attention)
        self.first = SplitLinear(user, item, config.hidden[0])
        self.mlp = MLP(config.hidden, DiceLayer, config.dropout)

    def forward(self, fields: Fields) -> Tensor:
        user = torch.cat([reshape(fields.user, 0, 0, -1), fields.user_dense], 2)
        item = torch.cat([reshape(fields.item, 0, 0, -1), self.attention(fields.history), fields.item_dense], 2)
        logits: Tensor = self.mlp(self.first(user, item), fields.mask)
        return logits
