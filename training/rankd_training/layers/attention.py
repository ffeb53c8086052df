"""DIN's attention over the history."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rankd_training.layers.fields import History
from rankd_training.layers.normalisation import Dice
from rankd_training.layers.precision import like, to_bfloat16
from rankd_training.layers.shapes import identity, picked, reshape
from rankd_training.layers.taps import Tap
from rankd_training.layers.terms import should_fold, weights


class Attention(nn.Module):
    """`Σ_t MLP([q, k_t, q − k_t, q ⊙ k_t]) · k_t`, with no softmax, over the entries that are not padding."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first, self.first_bias = weights(4, width, hidden, fan_in=4 * width), nn.Parameter(torch.zeros(hidden))
        self.dice, self.tap = Dice(hidden), Tap("attention")
        self.out, self.out_bias = weights(1, hidden, fan_in=hidden), nn.Parameter(torch.zeros(1))

    def forward(self, history: History) -> Tensor:
        """[B, N, H·D]."""
        query, keys = reshape(history.query, 0, 0, -1), reshape(history.keys, 0, 0, -1)
        first, bias = to_bfloat16(self.first), to_bfloat16(self.first_bias)
        layer = _Layer(first[0] + first[2], first[1] - first[2], first[3], bias)
        if not self.training and should_fold(query):
            weight = self.dice.summed(layer.by_keys(query, keys), self.out)
        elif not self.training:
            weight = self.dice.summed(layer.by_query(query, keys).flatten(0, 2), self.out)
        else:  # on the real pairs alone, which keeps padding out of Dice's statistics and saves its cost
            real = history.mask.unsqueeze(2).expand(-1, -1, query.shape[1])
            real = real if history.candidates is None else real * history.candidates.unsqueeze(1)
            pairs = real.flatten().nonzero().squeeze(1)
            s = picked(layer.by_query(to_bfloat16(query), to_bfloat16(keys)).flatten(0, 2), pairs)
            weight = keys.new_zeros(real.numel()).index_copy_(0, pairs, like(self.dice.summed(s, self.out), keys))
        weight = weight.view(-1, keys.shape[1], query.shape[1])
        pooled: Tensor = self.tap((weight + self.out_bias).transpose(1, 2)) @ (keys * history.mask.unsqueeze(2))
        return pooled


class _Layer(NamedTuple):
    """The first one. Given either side it is linear in the other: one product, with weights made once a request."""

    on_query: Tensor  # [W, hidden]
    on_key: Tensor
    on_product: Tensor
    bias: Tensor

    def by_query(self, query: Tensor, keys: Tensor) -> Tensor:
        """[B, T, N, hidden], for few candidates."""
        fields = query.flatten(0, 1).T  # the fold is a product too: a broadcast's gradient is slow
        folded = torch.stack([fields, torch.ones_like(fields)], 2) @ torch.stack([self.on_product, self.on_key], 1)
        own = (query @ self.on_query + self.bias).flatten(1).unsqueeze(1)
        s = torch.baddbmm(own, keys, folded.view(len(fields), len(query), -1).transpose(0, 1))
        return s.view(*s.shape[:2], query.shape[1], -1)

    def by_keys(self, query: Tensor, keys: Tensor) -> Tensor:
        """[B·T, hidden, N]: with the candidates last, Dice runs over long stretches of memory."""
        width, hidden = map(int, self.on_key.shape)
        same = identity(width, keys).unsqueeze(1)
        matrix = torch.cat([same * self.on_product.unsqueeze(2), self.on_key.unsqueeze(2)], 2)
        folded = keys @ reshape(matrix, 0, -1) + reshape(torch.cat([self.on_query.T, self.bias.unsqueeze(1)], 1), -1)
        s = reshape(folded, 0, -1, width + 1) @ pad(query, (0, 1), value=1.0).transpose(1, 2)
        return s.view(-1, hidden, query.shape[1])
