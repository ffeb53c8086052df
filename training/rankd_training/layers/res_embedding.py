"""Res-embedding (Zhou et al. 2019) writes an item id's embedding as a centre plus a residual."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rankd.features.schema import Field


class ResEmbedding(nn.Module):
    """Computes the paper's `E = W·C + R` for the item's id, whose own table row is the residual R.

    W says which values of some other fields the item has, so a new item has a centre too (cold start). The centres C
    are those values' embeddings, passed through a learned matrix for each field.
    """

    def __init__(self, item_id: str, fields: Sequence[str], dim: int) -> None:
        super().__init__()
        self.item_id = item_id
        self.fields = list(dict.fromkeys(fields))
        self.matrices = nn.Parameter(torch.eye(dim).repeat(len(self.fields), 1, 1) / len(self.fields))

    def add_centres(self, embeddings: Tensor, fields: Sequence[Field]) -> Tensor:
        """Add the centre to the id's embedding among `embeddings` [B, N or T, fields, D], if the id is there."""
        names = [field.name for field in fields]
        if self.item_id not in names:
            return embeddings
        first, *others = [embeddings[:, :, names.index(name)] @ self.matrices[k] for k, name in enumerate(self.fields)]
        centre = sum(others, first)
        id_field = names.index(self.item_id)
        return embeddings + pad(centre.unsqueeze(2), (0, 0, id_field, len(names) - id_field - 1))
