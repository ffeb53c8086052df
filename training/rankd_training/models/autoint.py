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
    """One interacting layer: `ReLU(heads + W_res e)`. As in the paper, the dot product is not scaled."""

    def __init__(self, dim: int, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.width = width
        self.weight = weights(dim, 4 * heads * width, fan_in=dim)  # query, key, value and residual, side by side

    def forward(self, x: Tensor) -> Tensor:
        """Return [B, N, F, heads·width], from the fields `x` [B, N, F, D].

        `(x Wq)(x Wk)ᵀ` equals `x (Wq Wkᵀ) xᵀ`, and Wv can be applied after the attention. All heads can therefore read
        `x` itself, without a projected copy for each.
        """
        dim = int(self.weight.shape[0])
        w = self.weight.view(-1, 4, self.heads, self.width).permute(1, 2, 0, 3)  # [4, heads, D, width]
        query_key = (w[0] @ w[1].transpose(1, 2)).transpose(0, 1).flatten(1)  # every head's Wq Wkᵀ: [D, heads·D]
        # The heads' Wv become one block-diagonal matrix [heads·D, heads·width].
        value = (w[2].unsqueeze(2) * identity(self.heads, x)[:, None, :, None]).flatten(2).flatten(0, 1)
        attention = (reshape(x @ query_key, 0, 0, -1, dim) @ x.transpose(2, 3)).softmax(3)  # [B, N, F·heads, F]
        heads = reshape(attention @ x, 0, 0, -1, self.heads * dim) @ value
        return torch.relu(heads + x @ w[3].transpose(0, 1).flatten(1))


class AutoInt(OverFields):
    """The logit is `wᵀ SelfAttention(e) + MLP(e)`, with one or more layers of self-attention."""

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
        flat_width = (self.users + self.items) * width
        self.out = weights(flat_width, 1, fan_in=flat_width)
        self.deep = self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        x = self.first(tiled(user, item))
        for layer in self.later:
            x = layer(x)
        logits: Tensor = (reshape(x, 0, 0, -1) @ self.out).squeeze(2) + self.deep(fields, [user], [item])
        return logits
