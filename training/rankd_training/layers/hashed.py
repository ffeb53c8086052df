"""A weight for each pair of values, found by hashing."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairBlock

_PRIME = 2**31 - 1
_GAIN = 10  # the weights are as sparse as embeddings, and need as long a step


class HashedPairs(nn.Module):
    """`Σ w[hash(id_i, id_j)]`, from each row's key. ONNX computes a hash in 64-bit integers just as torch does."""

    def __init__(self, sizes: Sizes, buckets: int, pairs: Iterable[tuple[int, int]] | None = None) -> None:
        super().__init__()
        self.pairs, self.buckets = FieldPairs(sizes.user, sizes.item, pairs), buckets
        self.weight = nn.Parameter(torch.zeros(buckets))

    def forward(self, fields: Fields) -> Tensor:
        """[B, N], or [B, 1] if all pairs are on the user side."""
        user, item = (extra[:, :, :, -1].detach().long() for extra in (fields.user_extra, fields.item_extra))
        return self.pairs.map(user, item, self._weights).total()

    def _weights(self, block: PairBlock) -> Tensor:
        mixed = (block.a * 1_000_003 + block.numbers * 7_654_321 + 1) % _PRIME
        return self.weight[((mixed * 48_271 % _PRIME) * (block.b + 40_503) % _PRIME) % self.buckets] * _GAIN
