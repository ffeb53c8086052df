"""Poly2 (Chang et al. 2010) is logistic regression with a hashed weight for each pair of values."""

from pydantic import PositiveInt
from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.hashed import HashedPairs
from rankd_training.models.lr import LR


class Poly2(LR):
    """The logit is `linear + Σ_{i<j} w[hash(id_i, id_j)]`."""

    class Config(LR.Config):
        buckets: PositiveInt = 2**20
        """The number of weights that the pairs of values are hashed into."""

        def needs_keys(self) -> bool:
            return True

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.pairs = HashedPairs(sizes, config.buckets)

    def forward(self, fields: Fields) -> Tensor:
        logits: Tensor = self.linear(fields) + self.pairs(fields)
        return logits
