"""Logistic regression has one weight for each value and each dense input."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.linear import LinearTerm
from rankd_training.models.network import Network, NetworkConfig


class LR(Network):
    """The logit is the linear term alone."""

    class Config(NetworkConfig):
        dim: Annotated[int, Field(ge=0, le=0)] = 0
        """It must be 0, because this model has a weight for each value and no embeddings."""
        l2: NonNegativeFloat = 5

        def extra_columns(self, fields: int) -> int:
            return 1

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.linear = LinearTerm(sizes)

    def forward(self, fields: Fields) -> Tensor:
        logits: Tensor = self.linear(fields)
        return logits
