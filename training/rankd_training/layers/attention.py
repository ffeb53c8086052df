"""DIN's attention over the history."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rankd_training.layers.fields import History
from rankd_training.layers.normalisation import Dice
from rankd_training.layers.shapes import reshape
from rankd_training.layers.taps import Tap
from rankd_training.layers.terms import should_fold, weights


class Attention(nn.Module):
    """`Σ_t MLP([q, k_t, q − k_t, q ⊙ k_t]) · k_t`, with no softmax, over the entries that are not padding.

    Hidden values are [B, hidden, T, N]: with the channel first, Dice runs over long stretches of memory.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.width, self.hidden = width, hidden
        self.first, self.first_bias = weights(4, width, hidden, fan_in=4 * width), nn.Parameter(torch.zeros(hidden))
        self.dice, self.tap = Dice(hidden, trailing=2), Tap("attention")
        self.out, self.out_bias = weights(1, hidden, fan_in=hidden), nn.Parameter(torch.zeros(1))

    def forward(self, history: History) -> Tensor:
        """[B, N, H·D]."""
        query, keys = reshape(history.query, 0, 0, -1), reshape(history.keys, 0, 0, -1)
        s = self._first_layer(query, keys)
        if self.training:  # on the real pairs alone, which keeps padding out of Dice's statistics and saves its cost
            real = history.mask.unsqueeze(2).expand_as(s[:, 0])
            real = real if history.candidates is None else real * history.candidates.unsqueeze(1)
            pairs = real.flatten().nonzero().squeeze(1)
            rows = s.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, pairs)
            weight = s.new_zeros(real.numel()).index_copy_(0, pairs, self.dice.summed(rows[:, :, None, None], self.out))
        else:
            weight = self.dice.summed(s, self.out)
        weight = weight.view(-1, keys.shape[1], query.shape[1])
        pooled: Tensor = self.tap((weight + self.out_bias).transpose(1, 2)) @ (keys * history.mask.unsqueeze(2))
        return pooled

    def _first_layer(self, query: Tensor, keys: Tensor) -> Tensor:
        on_query, on_key, on_product = self.first[0] + self.first[2], self.first[1] - self.first[2], self.first[3]
        of_keys = keys @ on_key + self.first_bias
        if self.training or not should_fold(query):
            s = (keys.unsqueeze(2) * query.unsqueeze(1)) @ on_product
            return s.add_(of_keys.unsqueeze(2)).add_((query @ on_query).unsqueeze(1)).permute(0, 3, 1, 2)
        # Given the keys, the layer is linear in the query: one product with weights that are made once a request.
        folded = keys.unsqueeze(1) * on_product.T.unsqueeze(1) + on_query.T.unsqueeze(1)
        folded = torch.cat([folded, of_keys.transpose(1, 2).unsqueeze(3)], 3)
        s = reshape(folded, 0, -1, self.width + 1) @ pad(query, (0, 1), value=1.0).transpose(1, 2)
        return s.view(-1, self.hidden, keys.shape[1], query.shape[1])
