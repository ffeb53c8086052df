"""A network with what surrounds it: field embeddings before; further heads and calibration after."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rankd.features.schema import Schema
from rankd_training.layers.attention import Attention
from rankd_training.layers.fields import FieldEmbedding, Fields
from rankd_training.layers.heads import AuxiliaryHeads
from rankd_training.layers.mlp import MLP
from rankd_training.layers.taps import listening, taps
from rankd_training.models import network_of
from rankd_training.models.network import NetworkConfig

_ATTENTION = 36


class Scorer(nn.Module):
    calibration: Tensor  # [2, H]: slopes and offsets. A regression's also take it from standard units to its own.

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__()
        self.heads, further, keyed = schema.heads, len(schema.heads) - 1, config.keyed()
        self.depths = [*range(config.dim), *[-1] * further, *config.depths(len(schema.fields) + 1)]
        self.embedding = FieldEmbedding(schema, config.dim, len(self.depths), keyed=keyed, centres=config.res_embedding)
        sizes, sequences = self.embedding.sizes, len(schema.sequences) - 1
        width = sizes.history_fields * sizes.dim
        self.sequences = nn.ModuleList(Attention(width, _ATTENTION) for _ in range(sequences))
        sizes = sizes._replace(item_dense=sizes.item_dense + len(self.sequences) * width)
        self.network = network_of(config.type)(sizes, config)
        shared = 1 + sum(len(mlp.weights[-1]) for mlp in self.network.modules() if isinstance(mlp, MLP))
        self.further = AuxiliaryHeads(sizes, further, shared) if further else None
        self.register_buffer("calibration", torch.tensor([[1.0], [0.0]]).repeat(1, len(self.heads)))

    def logits(
        self,
        table: Tensor,
        inputs: Mapping[str, Tensor],
        mask: Tensor | None = None,
        penalties: list[Tensor] | None = None,
    ) -> Tensor:
        """[B, N, H], before calibration."""
        fields: Fields = self.embedding(table, inputs, mask, penalties)
        if fields.sequences:  # each as the candidate attends to it
            attended = [attend(sequence) for attend, sequence in zip(self.sequences, fields.sequences, strict=True)]
            fields = fields._replace(item_dense=torch.cat([fields.item_dense, *attended], 2))
        with listening(taps(self.network, "hidden") if self.further else []) as hidden:
            main: Tensor = self.network(fields).unsqueeze(2)
        return torch.cat([main, self.further(fields, [*hidden.values(), main.detach()])], 2) if self.further else main

    def calibrated(self, logits: Tensor) -> Tensor:
        return logits * self.calibration[0] + self.calibration[1]

    def values(self, calibrated: Tensor) -> Tensor:
        """Each head's prediction for a shown item."""
        if not any(head.regression or head.after_click for head in self.heads):
            return torch.sigmoid(calibrated)
        own = [
            x if head.regression else torch.sigmoid(x)
            for head, x in zip(self.heads, calibrated.split(1, -1), strict=True)
        ]
        return torch.cat([x * own[0] if head.after_click else x for head, x in zip(self.heads, own, strict=True)], -1)

    def forward(self, table: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """What is served, [B, N, H]."""
        return self.values(self.calibrated(self.logits(table, inputs)))


def logit_of_both(a: Tensor, b: Tensor) -> Tensor:
    """The logit of `σ(a)·σ(b)`."""
    return -torch.logaddexp(-a, softplus(-a) - b)
