"""Recurrent layers that skip padding. They are unrolled in the graph."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from rankd_training.layers.terms import weights


class _Recurrent(nn.Module):
    gates: ClassVar[int]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.on_input, self.on_state = (weights(width, self.gates * width, fan_in=width) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(self.gates * width))


class GatedRecurrence(_Recurrent):
    """A GRU with `ũ = a·u` and `h' = (1 − ũ) h + ũ c`. With the mask as `a` it is plain; with attention, an AUGRU."""

    gates = 3

    def forward(self, inputs: Tensor, scales: Tensor) -> list[Tensor]:
        """The state [B, n, W] after each of the inputs [B, T, W], for scales [B, n, T]. Both lists are newest first."""
        gates, news = (inputs @ self.on_input + self.bias).split([2 * self.width, self.width], 2)
        steps = list(zip(gates.split(1, 1), news.split(1, 1), scales.split(1, 2), strict=True))
        state, states = scales[:, :, :1] * news[:, :1] * 0, []
        for gate, new, scale in reversed(steps):
            held_gate, held = (state @ self.on_state).split([2 * self.width, self.width], 2)
            update, reset = torch.sigmoid(gate + held_gate).split(self.width, 2)
            state = state + scale * update * (torch.tanh(new + reset * held) - state)
            states.append(state)
        return states[::-1]


class LSTM(_Recurrent):
    gates = 4

    def forward(self, inputs: Tensor, mask: Tensor, order: range) -> Tensor:
        """The states [B, S, W] for inputs [B, S, W], taken in this order. Padding leaves the state as it is."""
        projected, states = inputs @ self.on_input + self.bias, {}
        state = cell = inputs[:, 0] * 0
        for k in order:
            enter, forget, new, out = (projected[:, k] + state @ self.on_state).split(self.width, 1)
            real = mask[:, k : k + 1]
            cell = cell + real * (forget.sigmoid() * cell + enter.sigmoid() * new.tanh() - cell)
            states[k] = state = state + real * (out.sigmoid() * cell.tanh() - state)
        return torch.stack([states[k] for k in sorted(order)], 1)
