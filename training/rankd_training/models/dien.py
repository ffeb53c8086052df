"""DIEN (Zhou et al. 2019) finds interests in the history with a GRU, and evolves them with an attention-gated GRU."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.history import full_length, masked_softmax
from rankd_training.layers.recurrent import GatedRecurrence
from rankd_training.layers.shapes import reshape
from rankd_training.layers.taps import Tap
from rankd_training.layers.tower import Tower
from rankd_training.models.network import Network, SequenceConfig


class DIEN(Network):
    class Config(SequenceConfig):
        auxiliary: NonNegativeFloat = 0.1
        """The weight of the auxiliary loss, which teaches the first GRU to predict the history's next item. 0 turns it
        off.
        """

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        width, self.length, self.auxiliary = sizes.history_fields * sizes.dim, sizes.history_length, config.auxiliary
        self.extract, self.evolve = GatedRecurrence(width), GatedRecurrence(width)
        self.attention, self.tap = nn.Parameter(torch.eye(width)), Tap("attention")
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + 2 * width
        self.deep = Tower(sizes, user, item, config.hidden, config.dropout, dice=True)

    def forward(self, fields: Fields) -> Tensor:
        assert fields.history is not None
        (keys, mask), query = full_length(fields.history, self.length), reshape(fields.history.query, 0, 0, -1)
        interests = torch.cat(self.extract(keys, mask.unsqueeze(1)), 1)
        if fields.penalties is not None:
            fields.penalties.append(self.auxiliary * next_item_loss(interests, keys, mask))
        weight = masked_softmax(query @ (interests @ self.attention).transpose(1, 2), mask)
        evolved = self.evolve(interests, self.tap(weight))[0]
        logits: Tensor = self.deep(fields, [fields.user], [fields.item, evolved, evolved * query])
        return logits


def next_item_loss(interests: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Each state must tell the next entry from one that is drawn from the batch's. All are [B, T, …], newest first."""
    real = mask[:, 1:] > 0
    states, following, entries = interests[:, 1:][real], keys[:, :-1][real], keys[mask > 0]
    if not len(states):
        return interests.new_zeros(())
    drawn = entries[torch.randint(len(entries), (len(states),))]
    return -(logsigmoid((states * following).sum(1)) + logsigmoid(-(states * drawn).sum(1))).mean()
