"""FiBiNET's squeeze-and-excitation network (SENET) gives each field a weight, which is called its gate here."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rankd_training.layers.shapes import join, total
from rankd_training.layers.terms import weights

_MIN_HIDDEN = 4  # With one or two hidden units, all gates can die together.


class Basis(NamedTuple):
    """A low-rank form of the user side's gates: they equal `values @ mix`, where R is at most half of U.

    The gated user × item pairs can then be folded into R sets of weights for each request.
    """

    values: Tensor  # [B, N, R]
    mix: Tensor  # [R, U]


class Gates(NamedTuple):
    """The SENET's weight for each field."""

    values: Tensor  # [B, N, F]
    basis: Basis | None = None  # only in an export, and only if the user side's gates have a low rank


class Senet(nn.Module):
    """Computes the gates `a = ReLU(W2 ReLU(W1 z))`, where `z_i` is the max or the mean of field i's embedding."""

    def __init__(self, user: int, item: int, reduction: int, squeeze: Literal["max", "mean"]) -> None:
        super().__init__()
        self.squeeze = squeeze
        fields = user + item
        hidden = max(_MIN_HIDDEN, fields // reduction)
        self.user = weights(user, hidden, fan_in=fields)
        self.item = weights(item, hidden, fan_in=fields)
        self.out = weights(hidden, fields, fan_in=hidden)
        # There is no bias, so only positive weights make every gate start open. The last ones also start away from 0,
        # so that most stay positive, which `_basis` relies on.
        with torch.no_grad():
            self.user.abs_()
            self.item.abs_()
            self.out.abs_().add_(0.5 / hidden**0.5).div_(2)

    def forward(self, user: Tensor, item: Tensor) -> Gates:
        """Return the gates for the user side [B, 1, U, D] and the item side [B, N, I, D]."""
        z_user, z_item = self._squeezed(user), self._squeezed(item)
        hidden = torch.relu(z_item @ self.item + z_user @ self.user)
        gates = torch.relu(hidden @ self.out)
        return Gates(gates, self._basis(hidden, gates) if torch.onnx.is_in_onnx_export() else None)

    def _squeezed(self, embeddings: Tensor) -> Tensor:
        return embeddings.amax(3) if self.squeeze == "max" else total(embeddings) / int(embeddings.shape[3])

    def user_gate_weights(self) -> NDArray[np.float64]:
        """Return the last layer's weights for the user side as plain numbers, as the graph's shape depends on them."""
        return np.array(self.out.tolist())[:, : len(self.user)]

    def _basis(self, hidden: Tensor, gates: Tensor) -> Basis | None:
        """Write the user side's gates as a mix of a few values, or return None if that would take too many.

        A gate whose weights are all positive is never cut by its ReLU, so it is linear in the hidden units. The values
        are therefore the hidden units, followed by each gate that is not linear.
        """
        out = self.user_gate_weights()
        linear = np.all(out >= 0, axis=0)
        mix = np.concatenate([out * linear, np.eye(len(self.user))[~linear]])
        if 2 * len(mix) > len(linear):
            return None
        nonlinear_gates = [gates[:, :, k : k + 1] for k, is_linear in enumerate(linear.tolist()) if not is_linear]
        return Basis(join([hidden, *nonlinear_gates], 2), torch.tensor(mix.tolist()))
