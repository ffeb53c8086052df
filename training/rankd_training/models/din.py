"""DIN (Zhou et al. 2018) pools the history by the candidate's attention, and feeds it and the fields to an MLP."""

from pydantic import PositiveInt
from torch import Tensor

from rankd_training.layers.attention import TargetAttention
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.tower import Tower
from rankd_training.models.network import Network, SequenceConfig


class DIN(Network):
    """The logit is `MLP([e, attention(candidate, history)])`, with Dice as the MLP's activation."""

    class Config(SequenceConfig):
        attention: PositiveInt = 36
        """The number of hidden units of the attention over the history."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        width = sizes.history_fields * sizes.dim
        self.attention = TargetAttention(width, config.attention)
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + width
        self.deep = Tower(sizes, user, item, config.hidden, config.dropout, dice=True)

    def forward(self, fields: Fields) -> Tensor:
        logits: Tensor = self.deep(fields, [fields.user], [fields.item, self.attention(fields.history)])
        return logits
