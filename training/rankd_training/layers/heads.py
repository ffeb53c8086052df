"""Auxiliary heads make any network a multi-task model. The network itself gives the main head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.tower import Tower

_HIDDEN = 64


class AuxiliaryHeads(nn.Module):
    """Each head is a linear term of its own, plus a small MLP over the embeddings and the network's outputs.

    Those outputs are the last hidden layer of each of the network's MLPs, and its logit.
    """

    def __init__(self, sizes: Sizes, count: int, outputs_width: int) -> None:
        super().__init__()
        user_width = sizes.user * sizes.dim
        item_width = sizes.item * sizes.dim + outputs_width
        towers = [Tower(sizes, user_width, item_width, [_HIDDEN], dropout=0) for _ in range(count)]
        for tower in towers:  # Until its first label comes, a head is nearly constant and leaves the ranking alone.
            nn.init.zeros_(tower.mlp.weights[-1])
        self.towers = nn.ModuleList(towers)
        self.has_embeddings = bool(sizes.dim)

    def forward(self, fields: Fields, network_outputs: Sequence[Tensor]) -> Tensor:
        """Return logits [B, N, H − 1], given the network's outputs [B, N, ·]."""
        assert fields.auxiliary_linear is not None
        user, item = ([fields.user], [fields.item]) if self.has_embeddings else ([], [])
        logits = [tower(fields, user, [*item, *network_outputs]) for tower in self.towers]
        return torch.stack(logits, 2) + fields.auxiliary_linear
