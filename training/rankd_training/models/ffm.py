"""FFM (Juan et al. 2016) is a factorisation machine in which a value has an embedding for each partner field."""

from pydantic import NonNegativeFloat
from torch import Tensor

from rankd_training.layers.field_aware import FieldAware
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.models.network import FieldAwareConfig, OverFields


class FFM(OverFields):
    """The logit is `linear + Σ_{i<j} ⟨e_{i,j}, e_{j,i}⟩`, where `e_{i,j}` is field i's embedding for the partner j."""

    class Config(FieldAwareConfig):
        l2: NonNegativeFloat = 5

    def __init__(self, sizes: Sizes, config: FieldAwareConfig) -> None:
        super().__init__(sizes, config)
        self.products = FieldAware(sizes, self.users, self.items)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = self.products(fields, user, item).total()
        return logits
