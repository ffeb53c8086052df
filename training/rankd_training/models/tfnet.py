"""TFNet (Wu et al. 2020) multiplies pairs of fields through a tensor, gates the results, and feeds them to an MLP."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairBlock, tensor_product
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepConfig, OverFields


class TFNet(OverFields):
    """The logit is `linear + MLP([e, s])`, with `s_ij = g_ij · softmax(e_iᵀ G e_j) ⊙ (e_iᵀ M e_j)` for all i < j.

    The tensors M and G give a value for each of their slices. The gate `g_ij` is one number, which L1 makes sparse.
    Both gates are rankd's reading of the paper.
    """

    class Config(DeepConfig):
        slices: PositiveInt = 4
        """The number of slices of the interaction tensor, each of which gives one value for a pair of fields."""
        l1: NonNegativeFloat = 1e-5
        """The strength of the L1 penalty on the gate over pairs, which switches off the pairs that do not help."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.l1 = config.l1
        self.pairs = FieldPairs(self.users, self.items)
        self.tensor = weights(sizes.dim, config.slices, sizes.dim, fan_in=sizes.dim)
        self.slice_gate = weights(sizes.dim, config.slices, sizes.dim, fan_in=sizes.dim)
        self.pair_gate = nn.Parameter(torch.ones(len(self.pairs.pairs), 1))
        self.deep = self.tower(config, self.pairs.user_pairs * config.slices, self.pairs.item_pairs * config.slices)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        user_products, item_products = self.pairs.map(user, item, self.gated_product)
        if fields.penalties is not None:
            fields.penalties.append(self.l1 * self.pair_gate.relu().sum())
        logits: Tensor = self.deep(fields, [user, *user_products], [item, *item_products])
        return logits

    def gated_product(self, block: PairBlock) -> Tensor:
        """Return each pair's `s_ij`, of shape [B, 1 or N, P, slices]."""
        slice_weights = tensor_product(block, self.slice_gate).softmax(3)
        return tensor_product(block, self.tensor) * slice_weights * self.pair_gate[block.numbers].relu()
