"""AutoInt+ (Song et al. 2019) adds multi-head self-attention over the fields to an MLP."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import tiled
from rankd_training.layers.shapes import identity, reshape
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepOnlyConfig, OverFields


class SelfAttention(nn.Module):
    """`ReLU(heads + W_res e)`. As in the paper, the dot product is not scaled."""

    def __init__(self, dim: int, heads: int, width: int) -> None:
        super().__init__()
        self.heads, self.width = heads, width
        self.weight = weights(dim, 4 * heads * width, fan_in=dim)  # query, key, value, residual

    def forward(self, x: Tensor) -> Tensor:
        """[B, N, F, heads·width] from [B, N, F, D].

        `(x Wq)(x Wk)ᵀ` is `x (Wq Wkᵀ) xᵀ`, and Wv can wait until after the mixing, so all heads read `x` as it lies.
        """
        dim, own = int(self.weight.shape[0]), self.weight.view(-1, 4, self.heads, self.width).permute(1, 2, 0, 3)
        asking = (own[0] @ own[1].transpose(1, 2)).transpose(0, 1).flatten(1)
        value = (own[2].unsqueeze(2) * identity(self.heads, x)[:, None, :, None]).flatten(2).flatten(0, 1)
        mixed = (reshape(x @ asking, 0, 0, -1, dim) @ x.transpose(2, 3)).softmax(3) @ x
        return torch.relu(reshape(mixed, 0, 0, -1, self.heads * dim) @ value + x @ own[3].transpose(0, 1).flatten(1))


class AutoInt(OverFields):
    class Config(DeepOnlyConfig):
        layers: PositiveInt = 2
        """The number of self-attention layers."""
        heads: PositiveInt = 2
        """The number of attention heads in each layer."""
        head_width: PositiveInt = 16
        """The width of each head's queries, keys and values, in numbers."""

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
        x = self.first(tiled(user, item))
        for layer in self.later:
            x = layer(x)
        logits: Tensor = (reshape(x, 0, 0, -1) @ self.out).squeeze(2) + self.deep(fields, [user], [item])
        return logits
