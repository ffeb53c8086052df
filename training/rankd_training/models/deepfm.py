"""DeepFM (Guo et al. 2017) adds linear, FM and MLP terms over shared embeddings."""

from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import bi_interaction
from rankd_training.layers.shapes import total
from rankd_training.models.network import DeepConfig, OverFields


class DeepFM(OverFields):
    """The logit is `linear + Σ_{i<j} ⟨e_i, e_j⟩ + MLP(e)`."""

    Config = DeepConfig

    def __init__(self, sizes: Sizes, config: DeepConfig) -> None:
        super().__init__(sizes, config)
        self.deep = self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = total(bi_interaction(user, item)) + self.deep(fields, [user], [item])
        return logits
