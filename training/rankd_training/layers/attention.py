"""DIN's target attention (Zhou et al. 2018) pools the history differently for each candidate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rankd_training.layers.fields import History
from rankd_training.layers.hooks import HookPoint
from rankd_training.layers.normalisation import Dice
from rankd_training.layers.precision import cast_like, to_bfloat16
from rankd_training.layers.shapes import identity, picked, reshape
from rankd_training.layers.terms import should_fold, weights


class TargetAttention(nn.Module):
    """Computes `Σ_t MLP([q, k_t, q − k_t, q ⊙ k_t]) · k_t` for a candidate q and the history's entries k_t.

    As in the paper, there is no softmax. Padding is left out of the sum.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first = weights(4, width, hidden, fan_in=4 * width)  # one block each for q, k, q − k and q ⊙ k
        self.first_bias = nn.Parameter(torch.zeros(hidden))
        self.dice = Dice(hidden)
        self.tap = HookPoint("attention")
        self.out = weights(1, hidden, fan_in=hidden)
        self.out_bias = nn.Parameter(torch.zeros(1))

    def forward(self, history: History) -> Tensor:
        """Return the pooled history [B, N, W]."""
        query, keys = reshape(history.query, 0, 0, -1), reshape(history.keys, 0, 0, -1)
        first, bias = to_bfloat16(self.first), to_bfloat16(self.first_bias)
        layer = _HiddenLayer(on_query=first[0] + first[2], on_key=first[1] - first[2], on_product=first[3], bias=bias)
        if self.training:
            scores = self._training_scores(layer, query, keys, history)
        elif should_fold(query):
            scores = self.dice.weighted_sum(layer.with_keys_folded(query, keys), self.out)
        else:
            scores = self.dice.weighted_sum(layer.with_query_folded(query, keys).flatten(0, 2), self.out)
        scores = scores.view(-1, keys.shape[1], query.shape[1])  # [B, T, N]
        pooled: Tensor = self.tap((scores + self.out_bias).transpose(1, 2)) @ (keys * history.mask.unsqueeze(2))
        return pooled

    def _training_scores(self, layer: _HiddenLayer, query: Tensor, keys: Tensor, history: History) -> Tensor:
        """Return the scores [B·T·N], which are 0 where the entry or the candidate is padding.

        Only the real pairs pass through Dice, which keeps padding out of its statistics and saves its cost.
        """
        real = history.mask.unsqueeze(2).expand(-1, -1, query.shape[1])
        if history.candidate_mask is not None:
            real = real * history.candidate_mask.unsqueeze(1)
        real_pairs = real.flatten().nonzero().squeeze(1)
        hidden = picked(layer.with_query_folded(to_bfloat16(query), to_bfloat16(keys)).flatten(0, 2), real_pairs)
        scores = cast_like(self.dice.weighted_sum(hidden, self.out), keys)
        return keys.new_zeros(real.numel()).index_copy_(0, real_pairs, scores)


class _HiddenLayer(NamedTuple):
    """The attention's hidden layer before its activation: `q·on_query + k·on_key + (q ⊙ k)·on_product + bias`.

    With either q or k fixed, it is linear in the other. One of them is therefore folded into the weights, and a single
    matrix product applies those to the other, so `q ⊙ k` is never formed for all T·N pairs. Both methods take the query
    [B, N, W] and the keys [B, T, W], and give the same numbers.
    """

    on_query: Tensor  # [W, hidden], as are the next two
    on_key: Tensor
    on_product: Tensor
    bias: Tensor

    def with_query_folded(self, query: Tensor, keys: Tensor) -> Tensor:
        """Return [B, T, N, hidden]. This order is the cheaper one for few candidates."""
        q = query.flatten(0, 1).T
        # `q · on_product + on_key` is written as a matrix product, because the gradient of a broadcast is slow.
        folded = torch.stack([q, torch.ones_like(q)], 2) @ torch.stack([self.on_product, self.on_key], 1)
        query_term = (query @ self.on_query + self.bias).flatten(1).unsqueeze(1)
        hidden = torch.baddbmm(query_term, keys, folded.view(len(q), len(query), -1).transpose(0, 1))
        return hidden.view(*hidden.shape[:2], query.shape[1], -1)

    def with_keys_folded(self, query: Tensor, keys: Tensor) -> Tensor:
        """Return [B·T, hidden, N]. With the candidates last, Dice runs over long stretches of memory."""
        width, units = map(int, self.on_key.shape)
        diagonal = identity(width, keys).unsqueeze(1)
        # Each key becomes a matrix [hidden, W + 1]. Its last column is the bias, which a 1 after the query picks up.
        matrix = torch.cat([diagonal * self.on_product.unsqueeze(2), self.on_key.unsqueeze(2)], 2)
        folded = keys @ reshape(matrix, 0, -1) + reshape(torch.cat([self.on_query.T, self.bias.unsqueeze(1)], 1), -1)
        hidden = reshape(folded, 0, -1, width + 1) @ pad(query, (0, 1), value=1.0).transpose(1, 2)
        return hidden.view(-1, units, query.shape[1])
