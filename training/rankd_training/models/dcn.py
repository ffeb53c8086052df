"""DCN (Wang et al. 2017, 2021) adds a cross network to an MLP."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import tiled
from rankd_training.layers.shapes import reshape
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepOnlyConfig, OverFields


class CrossNetwork(nn.Module):
    """`x' = x0 (xᵀw) + b + x`, or in version 2 `x' = x0 ⊙ (W x + b) + x`."""

    def __init__(self, user: int, item: int, layers: int, version: int) -> None:
        super().__init__()
        self.user, self.version, width = user, version, user + item
        self.weight = weights(layers, width, width if version == 2 else 1, fan_in=width)
        self.bias = nn.Parameter(torch.zeros(layers, width))

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        """[B, N, width], from [B, 1, ·] and [B, N, ·]."""
        x = x0 = tiled(user, item)
        if self.version == 1:  # every layer's result is `scale · x0` plus the biases so far
            weight, biases = self.weight.squeeze(2), self.bias.cumsum(0)
            onto = user @ weight.T[: self.user] + item @ weight.T[self.user :]
            scale = 1 + onto[:, :, :1]
            for k in range(1, len(weight)):
                scale = scale * (1 + onto[:, :, k : k + 1]) + (biases[k - 1] * weight[k]).sum()
            return x0 * scale + biases[-1]
        for k in range(len(self.weight)):
            weight = self.weight[k]
            x = x + x0 * ((x @ weight if k else user @ weight[: self.user] + item @ weight[self.user :]) + self.bias[k])
        return x


class DCN(OverFields):
    class Config(DeepOnlyConfig):
        version: Literal[1, 2] = 2
        """Which cross layer is used: version 1 has a weight vector, and version 2 (DCN-V2) a full matrix."""
        layers: PositiveInt = 3
        """The number of cross layers."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        user, item = self.users * sizes.dim, self.items * sizes.dim
        self.cross = CrossNetwork(user, item, config.layers, config.version)
        self.out, self.deep = weights(user + item, 1, fan_in=user + item), self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        crossed = self.cross(reshape(user, 0, 0, -1), reshape(item, 0, 0, -1))
        logits: Tensor = (crossed @ self.out).squeeze(2) + self.deep(fields, [user], [item])
        return logits
