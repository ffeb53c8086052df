"""PNN (Qu et al. 2016) is an MLP over the embeddings and their inner products, or the outer product of their sum."""

from typing import Literal

from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, inner
from rankd_training.models.network import DeepOnlyConfig, OverFields


class PNN(OverFields):
    class Config(DeepOnlyConfig):
        product: Literal["inner", "outer", "both"] = "inner"
        """Which products the MLP reads beside the embeddings: the `"inner"` product of each pair of fields, the
        `"outer"` product of the fields' sum with itself, or `"both"`.
        """

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.pairs = FieldPairs(self.users, self.items, [] if config.product == "outer" else None)
        self.outer = config.product != "inner"
        self.deep = self.tower(config, self.pairs.shared, self.pairs.own + self.outer * sizes.dim**2)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        shared, own = self.pairs.map(user, item, inner)
        if self.outer:
            total = user.sum(2) + item.sum(2)
            own.append(total.unsqueeze(3) * total.unsqueeze(2))
        logits: Tensor = self.deep(fields, [user, *shared], [item, *own])
        return logits
