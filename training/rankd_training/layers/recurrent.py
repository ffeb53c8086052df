"""These recurrent layers skip padding. The exported graph has them unrolled."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from rankd_training.layers.terms import weights


class _RecurrentLayer(nn.Module):
    """Holds the weights of all of a cell's gates side by side. The state is as wide as the input."""

    gates: ClassVar[int]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.on_input = weights(width, self.gates * width, fan_in=width)
        self.on_state = weights(width, self.gates * width, fan_in=width)
        self.bias = nn.Parameter(torch.zeros(self.gates * width))


class AttentionalGRU(_RecurrentLayer):
    """A GRU whose update gate is scaled at each step: `ũ = a·u` and `h' = (1 − ũ) h + ũ c`.

    With the padding mask as `a` it is a plain GRU. With attention weights it is DIEN's AUGRU.
    """

    gates = 3

    def forward(self, inputs: Tensor, scales: Tensor) -> list[Tensor]:
        """Return the state [B, n, W] after each of the `inputs` [B, T, W], for `scales` [B, n, T] with n = 1 or N.

        The inputs and the states are listed newest first, and the recurrence starts from the oldest.
        """
        gates, proposals = (inputs @ self.on_input + self.bias).split([2 * self.width, self.width], 2)
        steps = list(zip(gates.split(1, 1), proposals.split(1, 1), scales.split(1, 2), strict=True))
        state = scales[:, :, :1] * proposals[:, :1] * 0  # zeros, whose B and n stay free in the graph
        states = []
        for input_gates, input_proposal, scale in reversed(steps):
            state_gates, state_proposal = (state @ self.on_state).split([2 * self.width, self.width], 2)
            update, reset = torch.sigmoid(input_gates + state_gates).split(self.width, 2)
            state = state + scale * update * (torch.tanh(input_proposal + reset * state_proposal) - state)
            states.append(state)
        return states[::-1]


class LSTM(_RecurrentLayer):
    """One direction of an LSTM. A step of padding leaves its state as it is."""

    gates = 4

    def forward(self, inputs: Tensor, mask: Tensor, order: range) -> Tensor:
        """Return the state [B, steps, W] after each of the `inputs` [B, steps, W], which are read in this `order`."""
        projected = inputs @ self.on_input + self.bias
        state = cell = inputs[:, 0] * 0
        states = {}
        for k in order:
            gates = projected[:, k] + state @ self.on_state
            input_gate, forget_gate, proposal, output_gate = gates.split(self.width, 1)
            real = mask[:, k : k + 1]
            cell = cell + real * (forget_gate.sigmoid() * cell + input_gate.sigmoid() * proposal.tanh() - cell)
            state = state + real * (output_gate.sigmoid() * cell.tanh() - state)
            states[k] = state
        return torch.stack([states[k] for k in sorted(order)], 1)
