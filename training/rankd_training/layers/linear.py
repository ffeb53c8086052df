"""The linear term is the wide part of a model: it has one weight for each value and each dense input."""

import torch
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.shapes import reshape, total


class LinearTerm(nn.Module):
    """Sums the values' weights and the weighted dense inputs. A value's weight is its row's first extra column."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.user = nn.Parameter(torch.zeros(sizes.user_dense))
        self.item = nn.Parameter(torch.zeros(sizes.item_dense))

    def forward(self, fields: Fields) -> Tensor:
        """Return logits [B, N]."""
        user = torch.cat([_linear_weights(fields.user_extra), fields.user_dense * self.user], 2)
        item = torch.cat([_linear_weights(fields.item_extra), fields.item_dense * self.item], 2)
        return total(item) + user.sum(2)


def _linear_weights(extra: Tensor) -> Tensor:
    """Return the first column of `extra` [B, n, fields, ·]. Slicing single floats is slow, and avoided if possible."""
    return reshape(extra if int(extra.shape[3]) == 1 else extra[:, :, :, :1], 0, 0, -1)
