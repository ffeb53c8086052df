"""FiBiNET's squeeze and excitation: a weight for each field."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from rankd_training.layers.shapes import join, total
from rankd_training.layers.terms import weights

_NARROWEST = 4  # with one or two hidden units, all gates can die together


class Basis(NamedTuple):
    """The user side's gates as `values @ mix`, where R is well under U."""

    values: Tensor  # [B, N, R]
    mix: Tensor  # [R, U]


class Gates(NamedTuple):
    values: Tensor  # [B, N, F]
    basis: Basis | None = None


class Senet(nn.Module):
    """`a = ReLU(W2 ReLU(W1 z))`, where `z_i` is the max or the mean of field i's embedding."""

    def __init__(self, user: int, item: int, reduction: int, squeeze: Literal["max", "mean"]) -> None:
        super().__init__()
        fields, self.squeeze = user + item, squeeze
        hidden = max(_NARROWEST, fields // reduction)
        self.user, self.item = weights(user, hidden, fan_in=fields), weights(item, hidden, fan_in=fields)
        self.out = weights(hidden, fields, fan_in=hidden)
        with torch.no_grad():  # with no bias, only positive weights start every gate open
            self.user.abs_()
            self.item.abs_()
            self.out.abs_().add_(0.5 / hidden**0.5).div_(2)  # away from 0, so that most stay positive: see `_basis`

    def forward(self, user: Tensor, item: Tensor) -> Gates:
        """From [B, 1, U, D] and [B, N, I, D]."""
        z_user, z_item = (e.amax(3) if self.squeeze == "max" else total(e) / int(e.shape[3]) for e in (user, item))
        hidden = torch.relu(z_item @ self.item + z_user @ self.user)
        gates = torch.relu(hidden @ self.out)
        return Gates(gates, self._basis(hidden, gates) if torch.onnx.is_in_onnx_export() else None)

    def _basis(self, hidden: Tensor, gates: Tensor) -> Basis | None:
        """A gate whose weights are all positive is never cut by its ReLU, and so is linear in the hidden units."""
        out = torch.tensor(self.out.tolist())[:, : len(self.user)]  # as constants, which the graph's shape depends on
        linear = (out >= 0).all(0)
        mix = torch.cat([out * linear, torch.eye(len(linear))[~linear]])
        if 2 * len(mix) > len(linear):
            return None
        others = [gates[:, :, k : k + 1] for k, is_linear in enumerate(linear.tolist()) if not is_linear]
        return Basis(join([hidden, *others], 2), torch.tensor(mix.tolist()))
