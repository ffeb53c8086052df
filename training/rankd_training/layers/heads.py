"""Further heads on a network, which gives the main one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.tower import Tower

_HIDDEN = 64


class AuxiliaryHeads(nn.Module):
    """Each is its own weight for each value, plus a small MLP over the embeddings and what the network made of them."""

    def __init__(self, sizes: Sizes, count: int, shared: int) -> None:
        """`shared` is the width of the network's last hidden layers and its logit."""
        super().__init__()
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + shared
        towers = [Tower(sizes, user, item, [_HIDDEN], 0) for _ in range(count)]
        self.towers, self.embedded = nn.ModuleList(towers), bool(sizes.dim)
        for tower in towers:  # until its first label comes, a head leaves the order alone
            nn.init.zeros_(tower.mlp.weights[-1])

    def forward(self, fields: Fields, shared: Sequence[Tensor]) -> Tensor:
        """[B, N, count]."""
        assert fields.further is not None
        user, item = ([fields.user], [fields.item]) if self.embedded else ([], [])
        return torch.stack([tower(fields, user, [*item, *shared]) for tower in self.towers], 2) + fields.further
