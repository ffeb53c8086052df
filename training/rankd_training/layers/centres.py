"""Res-embedding (Zhou et al. 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rankd.features.schema import Field


class Centres(nn.Module):
    """`E = W·C + R` for the item's id, whose table row is R.

    W says which values of some other fields the item has, so that a new item has it too. Their centres C are those
    values' embeddings through a learned matrix for each field.
    """

    def __init__(self, id: str, fields: Sequence[str], dim: int) -> None:
        super().__init__()
        self.id, self.fields = id, list(dict.fromkeys(fields))
        self.matrices = nn.Parameter(torch.eye(dim).repeat(len(self.fields), 1, 1) / len(self.fields))

    def added(self, embeddings: Tensor, fields: Sequence[Field]) -> Tensor:
        """For embeddings [B, n, fields, D] of items."""
        if self.id not in (names := [field.name for field in fields]):
            return embeddings
        parts = [embeddings[:, :, names.index(name)] @ self.matrices[k] for k, name in enumerate(self.fields)]
        place = names.index(self.id)
        return embeddings + pad(sum(parts[1:], parts[0]).unsqueeze(2), (0, 0, place, len(names) - place - 1))
