"""The factorisation machine (Rendle 2010): a linear term and the inner products of all pairs."""

from torch import Tensor

from rankd_training.layers.fields import Fields
from rankd_training.layers.pairs import pooled_pairs
from rankd_training.layers.shapes import total
from rankd_training.models.network import OverFields, ShallowConfig


class FM(OverFields):
    Config = ShallowConfig

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        return total(pooled_pairs(user, item))
