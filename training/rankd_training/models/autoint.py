"""AutoInt+ (Song et al. 2019): self-attention over the fields, beside an MLP."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import tiled
from rankd_training.layers.shapes import reshape
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepOnlyConfig, OverFields


class SelfAttention(nn.Module):
    """`ReLU(heads + W_res e)`. As in the paper, the dot product is not scaled."""

    def __init__(self, dim: int, heads: int, width: int) -> None:
        super().__init__()
        self.heads, self.width = heads, width
        self.weight = weights(dim, 4 * heads * width, fan_in=dim)  # query, key, value, residual

    def forward(self, fields: Tensor) -> Tensor:
        return self.attend(fields @ self.weight)

    def attend(self, projected: Tensor) -> Tensor:
        """[B, N, F, heads·width]."""
        *parts, residual = projected.split(self.heads * self.width, 3)
        query, key, value = (reshape(x, 0, 0, 0, self.heads, -1).transpose(2, 3) for x in parts)
        attended = (query @ key.transpose(3, 4)).softmax(4) @ value
        return torch.relu(reshape(attended.transpose(2, 3), 0, 0, 0, -1) + residual)


class AutoInt(OverFields):
    class Config(DeepOnlyConfig):
        layers: PositiveInt = 2
        heads: PositiveInt = 2
        head_width: PositiveInt = 16

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        width = config.heads * config.head_width
        self.first = SelfAttention(sizes.dim, config.heads, config.head_width)
        self.later = nn.ModuleList(
            SelfAttention(width, config.heads, config.head_width) for _ in range(config.layers - 1)
        )
        total = (self.users + self.items) * width
        self.out, self.deep = weights(total, 1, fan_in=total), self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        x = self.first.attend(tiled(user @ self.first.weight, item @ self.first.weight))
        for layer in self.later:
            x = layer(x)
        logits: Tensor = (reshape(x, 0, 0, -1) @ self.out).squeeze(2) + self.deep(fields, [user], [item])
        return logits
