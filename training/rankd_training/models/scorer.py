"""A network with what surrounds it: field embeddings before, the position term and calibration after."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rankd.features.schema import Schema
from rankd_training.layers.fields import FieldEmbedding
from rankd_training.models import NETWORKS
from rankd_training.models.network import NetworkConfig


class Scorer(nn.Module):
    calibration: Tensor

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__()
        network = NETWORKS[config.type]
        self.embedding = FieldEmbedding(schema, config.dim, config.dim + network.extra)
        self.network = network(self.embedding.sizes, config)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def logits(self, table: Tensor, inputs: Mapping[str, Tensor], mask: Tensor | None = None) -> Tensor:
        """[B, N], before calibration."""
        logits: Tensor = self.network(self.embedding(table, inputs, mask))
        return logits

    def calibrated(self, logits: Tensor) -> Tensor:
        return logits * self.calibration[0] + self.calibration[1]

    def forward(self, table: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """The scores that are served, [B, N]."""
        return torch.sigmoid(self.calibrated(self.logits(table, inputs)))
