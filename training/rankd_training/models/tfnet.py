"""TFNet (Wu et al. 2020) multiplies pairs of fields through a tensor, gates the results, and feeds them to an MLP."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairBlock, through
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepConfig, OverFields


class TFNet(OverFields):
    class Config(DeepConfig):
        slices: PositiveInt = 4
        """The number of slices of the interaction tensor, each of which gives one value for a pair of fields."""
        l1: NonNegativeFloat = 1e-5
        """The strength of the L1 penalty on the gate over pairs, which switches off the pairs that do not help."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.pairs, self.l1, slices = FieldPairs(self.users, self.items), config.l1, config.slices
        self.tensor, self.slice_gate = (weights(sizes.dim, slices, sizes.dim, fan_in=sizes.dim) for _ in range(2))
        self.pair_gate = nn.Parameter(torch.ones(len(self.pairs.pairs), 1))
        self.deep = self.tower(config, self.pairs.shared * slices, self.pairs.own * slices)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        shared, own = self.pairs.map(user, item, self.gated)
        if fields.penalties is not None:
            fields.penalties.append(self.l1 * self.pair_gate.relu().sum())
        logits: Tensor = self.deep(fields, [user, *shared], [item, *own])
        return logits

    def gated(self, block: PairBlock) -> Tensor:
        slices = through(block, self.slice_gate).softmax(3)
        return through(block, self.tensor) * slices * self.pair_gate[block.numbers].relu()
