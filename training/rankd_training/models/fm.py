"""The factorisation machine (Rendle 2010) adds the inner products of all pairs of fields to a linear term."""

from torch import Tensor

from rankd_training.layers.fields import Fields
from rankd_training.layers.pairs import bi_interaction
from rankd_training.layers.shapes import total
from rankd_training.models.network import OverFields, ShallowConfig


class FM(OverFields):
    """The logit is `linear + Σ_{i<j} ⟨e_i, e_j⟩`."""

    Config = ShallowConfig

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        return total(bi_interaction(user, item))
