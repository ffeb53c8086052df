"""FiBiNET's squeeze and excitation: a weight for each field."""

from typing import Literal

import torch
from torch import Tensor, nn

from rankd_training.layers.terms import weights

_NARROWEST = 4  # with one or two hidden units, all gates can die together


class Senet(nn.Module):
    """`a = ReLU(W2 ReLU(W1 z))`, where `z_i` is the max or the mean of field i's embedding."""

    def __init__(self, user: int, item: int, reduction: int, squeeze: Literal["max", "mean"]) -> None:
        super().__init__()
        fields, self.squeeze = user + item, squeeze
        hidden = max(_NARROWEST, fields // reduction)
        self.user, self.item = weights(user, hidden, fan_in=fields), weights(item, hidden, fan_in=fields)
        self.out = weights(hidden, fields, fan_in=hidden)
        with torch.no_grad():  # with no bias, only positive weights start every gate open
            for matrix in (self.user, self.item, self.out):
                matrix.abs_()

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        """Gates [B, N, F] from [B, 1, U, D] and [B, N, I, D]."""
        z_user, z_item = (e.amax(3) if self.squeeze == "max" else e.mean(3) for e in (user, item))
        return torch.relu(torch.relu(z_item @ self.item + z_user @ self.user) @ self.out)
