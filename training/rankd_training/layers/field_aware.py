"""In a field-aware model, such as FFM or ONN, a value has a separate embedding for each partner field."""

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairProducts, inner
from rankd_training.layers.shapes import reshape


class FieldAware(nn.Module):
    """Computes `⟨e_{i,j}, e_{j,i}⟩` for all fields i < j, where `e_{i,j}` is field i's embedding for the partner j.

    A table row holds those embeddings after its plain embedding and its linear weight. The pooled history has no row,
    so it uses its one embedding for every partner.
    """

    def __init__(self, sizes: Sizes, user: int, item: int) -> None:
        """`user` and `item` are the numbers of fields U and I, which include the pooled history."""
        super().__init__()
        self.dim = sizes.dim
        self.partners = user + item
        self.pairs = FieldPairs(user, item, partners=self.partners)

    def forward(self, fields: Fields, user: Tensor, item: Tensor) -> PairProducts:
        """Return the products. `user` [B, 1, U, D] and `item` [B, N, I, D] are the plain embeddings, history last."""
        user = self._partner_embeddings(fields.user_extra, user)
        item = self._partner_embeddings(fields.item_extra, item)
        return self.pairs.map(user, item, inner)

    def _partner_embeddings(self, extra: Tensor, plain: Tensor) -> Tensor:
        """Return one side's embeddings [B, 1 or N, fields·F, D]: those of each field for all its partners in turn."""
        embeddings = extra[:, :, :, 1 : 1 + self.partners * self.dim]
        stored_fields = int(extra.shape[2])
        if stored_fields < int(plain.shape[2]):  # this side has the pooled history
            embeddings = torch.cat([embeddings, plain[:, :, stored_fields:].repeat(1, 1, 1, self.partners)], 2)
        return reshape(embeddings, 0, 0, -1, self.dim)
