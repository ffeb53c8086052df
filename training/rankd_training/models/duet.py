"""Duet, rankd's own model, turns the user side into gates on the item's inputs, which a narrow MLP then reads.

A gate on each of the item's inputs does the work of user × item pairs, and costs each candidate one multiplication.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.mlp import MLP, ReluLayer
from rankd_training.layers.precision import to_bfloat16
from rankd_training.layers.shapes import reshape
from rankd_training.layers.terms import SplitLinear, weights
from rankd_training.models.network import DeepOnlyConfig, OverFields, Rate, Widths

# Embeddings are small, so the summary is scaled up. Batch normalisation would do that too, but it would also raise a
# user side that tells nothing to the size of one that does.
_SUMMARY_GAIN = 12
_GATE_GAIN = 6  # Gates that start near 1 learn slowly.


class Duet(OverFields):
    """The logit is `MLP([h, x ⊙ (1 + G h)])`, where x is the item side and `h = ReLU(S u)` sums up the user side u.

    The summary h and the gates are computed once a request.
    """

    class Config(DeepOnlyConfig):
        dim: PositiveInt = 32
        hidden: Widths = (256, 128)
        dropout: Rate = 0
        l2: NonNegativeFloat = 80
        summary: PositiveInt = 64
        """The width of the user side's summary, in numbers. It is computed once a request, and gates the item's inputs.
        """

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config.model_copy(update={"history": config.history or "sum"}))
        user = self.users * self.dim + sizes.user_dense
        item = self.items * self.dim + sizes.item_dense
        self.summary = weights(user, config.summary, fan_in=user)
        self.gate = weights(config.summary, item, fan_in=config.summary)
        self.first = SplitLinear(config.summary, item, config.hidden[0])
        self.mlp = MLP(config.hidden, ReluLayer, config.dropout)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        user = to_bfloat16(torch.cat([reshape(user, 0, 0, -1), fields.user_dense], 2))
        summary = torch.relu(user @ to_bfloat16(self.summary * _SUMMARY_GAIN))
        gates = summary @ to_bfloat16(self.gate * _GATE_GAIN) + 1
        # The small embeddings and the large dense inputs are gated apart, so that each gets its own scale in int8.
        embedding_gates, dense_gates = gates.split([self.items * self.dim, self.sizes.item_dense], 2)
        embeddings = to_bfloat16(reshape(item, 0, 0, -1)) * embedding_gates
        dense = to_bfloat16(fields.item_dense) * dense_gates
        logits: Tensor = self.mlp(self.first(summary, torch.cat([embeddings, dense], 2)), fields.mask)
        return logits
