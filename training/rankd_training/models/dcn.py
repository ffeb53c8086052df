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
    """Each layer computes `x' = x0 (xᵀw) + b + x` in version 1, and `x' = x0 ⊙ (W x + b) + x` in version 2."""

    def __init__(self, user: int, item: int, layers: int, version: int) -> None:
        """`user` and `item` are the widths of the two sides' flattened embeddings."""
        super().__init__()
        self.user_width = user
        self.version = version
        width = user + item
        self.weight = weights(layers, width, width if version == 2 else 1, fan_in=width)
        self.bias = nn.Parameter(torch.zeros(layers, width))

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        """Return the last layer's result [B, N, F·D], from the user side [B, 1, U·D] and the item side [B, N, I·D]."""
        return self._version_1(user, item) if self.version == 1 else self._version_2(user, item)

    def _version_1(self, user: Tensor, item: Tensor) -> Tensor:
        """Every layer's result is `scale · x0` plus the biases so far, so only that one number is carried along."""
        x0 = tiled(user, item)
        weight, biases = self.weight.squeeze(2), self.bias.cumsum(0)
        x0_dot_w = user @ weight.T[: self.user_width] + item @ weight.T[self.user_width :]  # [B, N, layers]
        scale = 1 + x0_dot_w[:, :, :1]
        for k in range(1, len(weight)):
            scale = scale * (1 + x0_dot_w[:, :, k : k + 1]) + (biases[k - 1] * weight[k]).sum()
        return x0 * scale + biases[-1]

    def _version_2(self, user: Tensor, item: Tensor) -> Tensor:
        x = x0 = tiled(user, item)
        for k in range(len(self.weight)):
            weight = self.weight[k]
            # Only the first layer can read the user side once a request. After it, all of x depends on the candidate.
            wx = x @ weight if k else user @ weight[: self.user_width] + item @ weight[self.user_width :]
            x = x + x0 * (wx + self.bias[k])
        return x


class DCN(OverFields):
    """The logit is `wᵀ CrossNetwork(e) + MLP(e)`."""

    class Config(DeepOnlyConfig):
        version: Literal[1, 2] = 2
        """Which cross layer is used: version 1 has a weight vector, and version 2 (DCN-V2) a full matrix."""
        layers: PositiveInt = 3
        """The number of cross layers."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        user, item = self.users * sizes.dim, self.items * sizes.dim
        self.cross = CrossNetwork(user, item, config.layers, config.version)
        self.out = weights(user + item, 1, fan_in=user + item)
        self.deep = self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        crossed = self.cross(reshape(user, 0, 0, -1), reshape(item, 0, 0, -1))
        logits: Tensor = (crossed @ self.out).squeeze(2) + self.deep(fields, [user], [item])
        return logits
