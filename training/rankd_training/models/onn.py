"""ONN (Yang et al. 2020) is an MLP over plain embeddings and field-aware inner products, both batch-normalised."""

from torch import Tensor

from rankd_training.layers.field_aware import FieldAware
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.normalisation import BatchNorm
from rankd_training.layers.shapes import join, reshape
from rankd_training.models.network import DeepConfig, FieldAwareConfig, OverFields


class ONN(OverFields):
    """The logit is `MLP(BN([e, ⟨e_{i,j}, e_{j,i}⟩ for all i < j]))`, with FFM's embedding for each partner field."""

    class Config(FieldAwareConfig, DeepConfig):
        pass

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.linear = None
        self.products = FieldAware(sizes, self.users, self.items)
        pairs = self.products.pairs
        self.user_norm = BatchNorm(self.users * sizes.dim + pairs.user_pairs)
        self.item_norm = BatchNorm(self.items * sizes.dim + pairs.item_pairs)
        self.deep = self.tower(config, pairs.user_pairs, pairs.item_pairs)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        user_products, item_products = self.products(fields, user, item)
        user = self.user_norm(join([reshape(user, 0, 0, -1), *user_products], 2))
        item = self.item_norm(join([reshape(item, 0, 0, -1), *item_products], 2), fields.mask)
        logits: Tensor = self.deep(fields, [user], [item])
        return logits
