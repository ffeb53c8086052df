"""The base MLP reads the embeddings and the summed history; it is the baseline that DIN is measured against."""

from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.models.network import DeepConfig, DeepOnlyConfig, OverFields


class BaseMLP(OverFields):
    """The logit is `MLP(e)`."""

    Config = DeepOnlyConfig

    def __init__(self, sizes: Sizes, config: DeepConfig) -> None:
        super().__init__(sizes, config.model_copy(update={"history": config.history or "sum"}))
        self.deep = self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = self.deep(fields, [user], [item])
        return logits
