"""The scorer is the whole model that is trained and exported: embeddings, network, auxiliary heads and calibration."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rankd.features.schema import Schema
from rankd_training.layers.attention import TargetAttention
from rankd_training.layers.fields import FieldEmbedding, Fields
from rankd_training.layers.heads import AuxiliaryHeads
from rankd_training.layers.hooks import hook_points, record_activations
from rankd_training.layers.mlp import MLP
from rankd_training.models import network_class
from rankd_training.models.network import NetworkConfig

_ATTENTION_UNITS = 36


class Scorer(nn.Module):
    """Turns the encoder's inputs into a prediction for each of the H heads. The main head comes first."""

    # [2, H]: the slope and the offset of each head's logit. For a regression they also undo the standardisation.
    calibration: Tensor

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__()
        self.heads = schema.heads
        auxiliary_heads = len(schema.heads) - 1
        # This lists the depth of each learned column of a table row. `layers.fields` shows their order.
        self.depths = [*range(config.dim), *[-1] * auxiliary_heads, *config.extra_depths(len(schema.fields) + 1)]
        self.embedding = FieldEmbedding(
            schema, config.dim, len(self.depths), keyed=config.needs_keys(), res_embedding=config.res_embedding
        )
        # The network reads the first history itself. Each other one is pooled here, and joins the dense inputs.
        sizes = self.embedding.sizes
        entry_width = sizes.history_fields * sizes.dim
        other_histories = len(schema.sequences) - 1
        self.sequences = nn.ModuleList(TargetAttention(entry_width, _ATTENTION_UNITS) for _ in range(other_histories))
        sizes = sizes._replace(item_dense=sizes.item_dense + len(self.sequences) * entry_width)
        self.network = network_class(config.type)(sizes, config)
        # The auxiliary heads read the last hidden layer of each of the network's MLPs, and its logit.
        hidden_width = sum(len(mlp.weights[-1]) for mlp in self.network.modules() if isinstance(mlp, MLP))
        self.further = AuxiliaryHeads(sizes, auxiliary_heads, hidden_width + 1) if auxiliary_heads else None
        self.register_buffer("calibration", torch.tensor([[1.0], [0.0]]).repeat(1, len(self.heads)))

    def forward(self, table: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the predictions [B, N, H] that are served."""
        return self.values(self.calibrated(self.logits(table, inputs)))

    def logits(
        self,
        table: Tensor,
        inputs: Mapping[str, Tensor],
        mask: Tensor | None = None,
        penalties: list[Tensor] | None = None,
    ) -> Tensor:
        """Return logits [B, N, H], before calibration. `Fields` explains `mask` and `penalties`."""
        fields: Fields = self.embedding(table, inputs, mask, penalties)
        if fields.other_histories:
            pooled = [attend(history) for attend, history in zip(self.sequences, fields.other_histories, strict=True)]
            fields = fields._replace(item_dense=torch.cat([fields.item_dense, *pooled], 2))
        with record_activations(hook_points(self.network, "hidden") if self.further else []) as hidden:
            main: Tensor = self.network(fields).unsqueeze(2)
        if self.further is None:
            return main
        return torch.cat([main, self.further(fields, [*hidden.values(), main.detach()])], 2)

    def calibrated(self, logits: Tensor) -> Tensor:
        """Apply each head's slope and offset to logits […, H]."""
        return logits * self.calibration[0] + self.calibration[1]

    def values(self, calibrated: Tensor) -> Tensor:
        """Turn calibrated logits […, H] into each head's prediction for a shown item.

        A head with `after = "click"` predicts its label given a click, so it is multiplied by the main head (ESMM).
        """
        if not any(head.regression or head.after_click for head in self.heads):
            return torch.sigmoid(calibrated)
        predictions = [
            x if head.regression else torch.sigmoid(x)
            for head, x in zip(self.heads, calibrated.split(1, -1), strict=True)
        ]
        click = predictions[0]
        per_impression = [x * click if head.after_click else x for head, x in zip(self.heads, predictions, strict=True)]
        return torch.cat(per_impression, -1)


def joint_logit(a: Tensor, b: Tensor) -> Tensor:
    """Return the logit of `σ(a)·σ(b)`, without forming probabilities that could round to 0 or 1."""
    return -torch.logaddexp(-a, softplus(-a) - b)
