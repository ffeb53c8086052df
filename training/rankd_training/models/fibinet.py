"""FiBiNET (Huang et al. 2019) feeds bilinear pairs of fields, plain and re-weighted by a SENET, to an MLP."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor

from rankd_training.layers.bilinear import Bilinear, Kind, PairLinear, centred
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.mlp import MLP, ReluLayer
from rankd_training.layers.senet import Senet
from rankd_training.layers.taps import Tap
from rankd_training.layers.terms import SplitLinear
from rankd_training.models.network import DeepConfig, OverFields


class FiBiNET(OverFields):
    class Config(DeepConfig):
        bilinear: Kind = "each"
        """Which pairs of fields share a bilinear matrix: `"all"` has one for all pairs, `"each"` one for each left
        field, and `"interaction"` one for each pair.
        """
        squeeze: Literal["max", "mean"] = "max"
        """How the SENET pools a field's embedding into one number."""
        reduction: PositiveInt = 8
        """The SENET's reduction ratio. Its hidden layer has the number of fields divided by this, and at least 4 units.
        """

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        user, item, first = self.users, self.items, config.hidden[0]
        fan_in = (user + item) * (user + item - 1) * sizes.dim + sizes.user_dense + sizes.item_dense
        self.senet = Senet(user, item, config.reduction, config.squeeze)
        self.tap = Tap("field_weights", self.with_history.names)
        self.bilinear = Bilinear(user, item, sizes.dim, config.bilinear)
        self.plain, self.gated = (PairLinear(user, item, sizes.dim, first, fan_in) for _ in range(2))
        self.dense = SplitLinear(sizes.user_dense, sizes.item_dense, first, fan_in)
        self.mlp = MLP(config.hidden, ReluLayer, config.dropout)

    def forward(self, fields: Fields) -> Tensor:
        return super().forward(centred(fields))

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        pairs, gates = self.bilinear(user, item), self.senet(user, item)
        self.tap(gates.values)
        # The pairs of the re-weighted fields `a_i e_i` are `a_i a_j p_ij`, so they need no second bilinear pass.
        first = self.plain(pairs) + self.gated(pairs, gates) + self.dense(fields.user_dense, fields.item_dense)
        logits: Tensor = self.mlp(first, fields.mask)
        return logits
