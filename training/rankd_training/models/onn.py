"""ONN (Yang et al. 2020) is an MLP over plain embeddings and field-aware inner products, both batch-normalised."""

from torch import Tensor

from rankd_training.layers.field_aware import FieldAware
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.normalisation import BatchNorm
from rankd_training.layers.shapes import join, reshape
from rankd_training.models.network import DeepConfig, FieldAwareConfig, OverFields


class ONN(OverFields):
    class Config(FieldAwareConfig, DeepConfig):
        pass

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.linear, self.products = None, FieldAware(sizes, self.users, self.items)
        shared, own = self.products.pairs.shared, self.products.pairs.own
        self.user_norm, self.item_norm = (
            BatchNorm(self.users * sizes.dim + shared),
            BatchNorm(self.items * sizes.dim + own),
        )
        self.deep = self.tower(config, shared, own)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        shared, own = self.products(fields, user, item)
        user = self.user_norm(join([reshape(user, 0, 0, -1), *shared], 2))
        item = self.item_norm(join([reshape(item, 0, 0, -1), *own], 2), fields.mask)
        logits: Tensor = self.deep(fields, [user], [item])
        return logits
