"""Hashed feature crosses give each pair of values a weight, without a table of all pairs (the hashing trick)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairBlock

_PRIME = 2**31 - 1
_GAIN = 10  # These weights are updated as rarely as embeddings, so they need steps as large as the embeddings' ones.


class HashedPairs(nn.Module):
    """Computes `Σ w[hash(key_i, key_j)]` over some pairs of fields, or all. A value's key ends its table row.

    The hash uses 64-bit integers only, which ONNX computes exactly as torch does.
    """

    def __init__(self, sizes: Sizes, buckets: int, pairs: Iterable[tuple[int, int]] | None = None) -> None:
        super().__init__()
        self.pairs = FieldPairs(sizes.user, sizes.item, pairs)
        self.buckets = buckets
        self.weight = nn.Parameter(torch.zeros(buckets))

    def forward(self, fields: Fields) -> Tensor:
        """Return [B, N], or [B, 1] if all pairs are within the user side."""
        user_keys = fields.user_extra[:, :, :, -1].detach().long()
        item_keys = fields.item_extra[:, :, :, -1].detach().long()
        return self.pairs.map(user_keys, item_keys, self._weights).total()

    def _weights(self, block: PairBlock) -> Tensor:
        mixed = (block.a * 1_000_003 + block.numbers * 7_654_321 + 1) % _PRIME
        hashed = (mixed * 48_271 % _PRIME) * (block.b + 40_503) % _PRIME
        return self.weight[hashed % self.buckets] * _GAIN
