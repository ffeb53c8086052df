"""FiBiNET (Huang et al. 2019) feeds bilinear pairs of fields, plain and re-weighted by a SENET, to an MLP."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor

from rankd_training.layers.bilinear import Bilinear, Kind, PairLinear, centred
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.hooks import HookPoint
from rankd_training.layers.mlp import MLP, ReluLayer
from rankd_training.layers.senet import Senet
from rankd_training.layers.terms import SplitLinear
from rankd_training.models.network import DeepConfig, OverFields


class FiBiNET(OverFields):
    """The logit is `linear + MLP([p, q])` over all pairs i < j, with `p_ij = (e_i W) ⊙ e_j`.

    `q` is the same product of the re-weighted fields `a_i e_i`, where `a = SENET(e)`. Both branches share W, so
    `q_ij = a_i a_j p_ij`, and no second bilinear pass is needed.
    """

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
        users, items, first_width = self.users, self.items, config.hidden[0]
        pairs = (users + items) * (users + items - 1) // 2
        fan_in = 2 * pairs * sizes.dim + sizes.user_dense + sizes.item_dense
        self.senet = Senet(users, items, config.reduction, config.squeeze)
        self.tap = HookPoint("field_weights", self.with_history.names)
        self.bilinear = Bilinear(users, items, sizes.dim, config.bilinear)
        # The MLP's first layer has three blocks: for p, for q, and for the dense inputs.
        self.plain = PairLinear(users, items, sizes.dim, first_width, fan_in)
        self.gated = PairLinear(users, items, sizes.dim, first_width, fan_in)
        self.dense = SplitLinear(sizes.user_dense, sizes.item_dense, first_width, fan_in)
        self.mlp = MLP(config.hidden, ReluLayer, config.dropout)

    def forward(self, fields: Fields) -> Tensor:
        return super().forward(centred(fields))

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        pairs = self.bilinear(user, item)
        gates = self.senet(user, item)
        self.tap(gates.values)
        terms = self.plain(pairs) + self.gated(pairs, gates) + self.dense(fields.user_dense, fields.item_dense)
        logits: Tensor = self.mlp(terms, fields.mask)
        return logits
