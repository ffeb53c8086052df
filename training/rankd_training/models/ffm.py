"""FFM (Juan et al. 2016): an FM in which a value has an embedding for each partner field."""

from pydantic import PositiveInt
from torch import Tensor

from rankd_training.layers.field_aware import FieldAware
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.models.network import (
    FieldsConfig,
    OverFields,
)


class FFM(OverFields):
    class Config(FieldsConfig):
        dim: PositiveInt = 8

        def extra(self, fields: int) -> int:
            return 1 + FieldAware.width(fields, self.dim)

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.products = FieldAware(sizes, self.users, self.items)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        total: Tensor = self.products(fields, user, item).total()
        return total
