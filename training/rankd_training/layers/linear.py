"""The linear term: one weight for each value, plus the dense inputs."""

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.shapes import reshape, total


class LinearTerm(nn.Module):
    """A value's weight is the first entry of its table row after the embedding."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.user = nn.Parameter(torch.zeros(sizes.user_dense))
        self.item = nn.Parameter(torch.zeros(sizes.item_dense))

    def forward(self, fields: Fields) -> Tensor:
        """[B, N]."""
        user = torch.cat([_first(fields.user_extra), fields.user_dense * self.user], 2)
        item = torch.cat([_first(fields.item_extra), fields.item_dense * self.item], 2)
        return total(item) + user.sum(2)


def _first(extra: Tensor) -> Tensor:
    return reshape(extra if int(extra.shape[3]) == 1 else extra[:, :, :, :1], 0, 0, -1)  # picking floats is slow
