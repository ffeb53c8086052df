"""The linear term: one weight for each value, plus the dense inputs."""

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.shapes import reshape


class LinearTerm(nn.Module):
    """A value's weight is the one entry of its table row after the embedding."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.user = nn.Parameter(torch.zeros(sizes.user_dense))
        self.item = nn.Parameter(torch.zeros(sizes.item_dense))

    def forward(self, fields: Fields) -> Tensor:
        """[B, N]."""
        user = torch.cat([reshape(fields.user_extra, 0, 0, -1), fields.user_dense * self.user], 2)
        item = torch.cat([reshape(fields.item_extra, 0, 0, -1), fields.item_dense * self.item], 2)
        return item.sum(2) + user.sum(2)
