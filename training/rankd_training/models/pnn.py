"""PNN (Qu et al. 2016) is an MLP over the embeddings and their inner products, or the outer product of their sum."""

from typing import Literal

from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, inner
from rankd_training.models.network import DeepOnlyConfig, OverFields


class PNN(OverFields):
    """The logit is `MLP([e, products])`: `⟨e_i, e_j⟩` for all i < j (IPNN), `s sᵀ` with `s = Σ e_i` (OPNN), or both."""

    class Config(DeepOnlyConfig):
        product: Literal["inner", "outer", "both"] = "inner"
        """Which products the MLP reads beside the embeddings: the `"inner"` product of each pair of fields, the
        `"outer"` product of the fields' sum with itself, or `"both"`.
        """

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.pairs = FieldPairs(self.users, self.items, [] if config.product == "outer" else None)
        self.outer = config.product != "inner"
        outer_width = sizes.dim**2 if self.outer else 0
        self.deep = self.tower(config, self.pairs.user_pairs, self.pairs.item_pairs + outer_width)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        user_products, item_products = self.pairs.map(user, item, inner)
        if self.outer:
            summed = user.sum(2) + item.sum(2)
            item_products.append(summed.unsqueeze(3) * summed.unsqueeze(2))
        logits: Tensor = self.deep(fields, [user, *user_products], [item, *item_products])
        return logits
