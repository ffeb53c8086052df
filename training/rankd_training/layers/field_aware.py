"""An embedding for each partner field, as FFM and ONN have."""

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, Sides, inner
from rankd_training.layers.shapes import reshape


class FieldAware(nn.Module):
    """`⟨e_{i,j}, e_{j,i}⟩` for i < j. A table row holds them after its plain embedding and its linear weight."""

    def __init__(self, sizes: Sizes, user: int, item: int) -> None:
        """`user` and `item` count the pooled history too, which meets every partner with its one embedding."""
        super().__init__()
        self.dim, self.partners = sizes.dim, user + item
        self.pairs = FieldPairs(user, item, partners=self.partners)

    def forward(self, fields: Fields, user: Tensor, item: Tensor) -> Sides:
        """`user` and `item` are the plain embeddings, with the history's last."""
        return self.pairs.map(self._side(fields.user_extra, user), self._side(fields.item_extra, item), inner)

    def _side(self, extra: Tensor, plain: Tensor) -> Tensor:
        embeddings = extra[:, :, :, 1 : 1 + self.partners * self.dim]
        if (stored := int(extra.shape[2])) < int(plain.shape[2]):
            embeddings = torch.cat([embeddings, plain[:, :, stored:].repeat(1, 1, 1, self.partners)], 2)
        return reshape(embeddings, 0, 0, -1, self.dim)
