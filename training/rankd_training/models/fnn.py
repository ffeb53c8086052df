"""FNN (Zhang et al. 2016) is an MLP over embeddings and linear weights that start as those of a trained FM."""

from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.models.network import DeepConfig, FieldsConfig, OverFields


class FNN(OverFields):
    """The logit is `MLP([e, w])`, where `w_i` is field i's linear weight. A pretrained FM initialises both."""

    class Config(DeepConfig):
        def pretraining_settings(self) -> dict[str, object]:
            # The FM keeps its own default of `l2`, because a model without an MLP needs a weaker one.
            return self.model_dump(include=set(FieldsConfig.model_fields) - {"l2"}) | {"type": "fm"}

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.linear = None
        self.deep = self.tower(config, sizes.user, sizes.item)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = self.deep(fields, [user, fields.user_extra], [item, fields.item_extra])
        return logits
