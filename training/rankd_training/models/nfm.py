"""NFM (He and Chua 2017) adds a linear term to an MLP over the sum of all pairs' element-wise products."""

from pydantic import PositiveInt
from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.normalisation import BatchNorm
from rankd_training.layers.pairs import bi_interaction
from rankd_training.layers.tower import Tower
from rankd_training.models.network import DeepConfig, OverFields


class NFM(OverFields):
    """The logit is `linear + MLP(BN(Σ_{i<j} e_i ⊙ e_j))`. The paper calls that sum bi-interaction pooling."""

    class Config(DeepConfig):
        dim: PositiveInt = 32

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.norm = BatchNorm(sizes.dim)
        self.deep = Tower(sizes, 0, sizes.dim, config.hidden, config.dropout)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = self.deep(fields, [], [self.norm(bi_interaction(user, item), fields.mask)])
        return logits
