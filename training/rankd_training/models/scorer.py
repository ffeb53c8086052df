"""A network with what surrounds it: field embeddings before, the position term and calibration after."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rankd.features.schema import Schema
from rankd_training.layers.fields import FieldEmbedding
from rankd_training.models import network_of
from rankd_training.models.network import NetworkConfig


class Scorer(nn.Module):
    calibration: Tensor

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__()
        width = config.dim + config.extra(len(schema.fields) + 1)
        self.embedding = FieldEmbedding(schema, config.dim, width, keyed=config.keyed())
        self.network = network_of(config.type)(self.embedding.sizes, config)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def logits(
        self,
        table: Tensor,
        inputs: Mapping[str, Tensor],
        mask: Tensor | None = None,
        penalties: list[Tensor] | None = None,
    ) -> Tensor:
        """[B, N], before calibration."""
        logits: Tensor = self.network(self.embedding(table, inputs, mask, penalties))
        return logits

    def calibrated(self, logits: Tensor) -> Tensor:
        return logits * self.calibration[0] + self.calibration[1]

    def forward(self, table: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """The scores that are served, [B, N]."""
        return torch.sigmoid(self.calibrated(self.logits(table, inputs)))
