"""DIEN (Zhou et al. 2019) finds interests in the history with a GRU, and evolves them with an attention-gated GRU."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.history import masked_softmax, unrollable_history
from rankd_training.layers.hooks import HookPoint
from rankd_training.layers.recurrent import AttentionalGRU
from rankd_training.layers.shapes import reshape
from rankd_training.layers.tower import Tower
from rankd_training.models.network import Network, SequenceConfig


class DIEN(Network):
    """The logit is `MLP([e, h, h ⊙ q])`, where q is the candidate and h the user's evolved interest.

    The interest extractor is a GRU over the history, and runs once a request. The interest evolving layer is an AUGRU
    over the extractor's states, and follows those that the candidate attends to.
    """

    class Config(SequenceConfig):
        auxiliary: NonNegativeFloat = 0.1
        """The weight of the auxiliary loss, which teaches the first GRU to predict the history's next item. 0 turns it
        off.
        """

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.length = sizes.history_length
        self.auxiliary_weight = config.auxiliary
        width = sizes.history_fields * sizes.dim
        self.extract = AttentionalGRU(width)
        self.evolve = AttentionalGRU(width)
        self.attention = nn.Parameter(torch.eye(width))
        self.tap = HookPoint("attention")
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + 2 * width
        self.deep = Tower(sizes, user, item, config.hidden, config.dropout, dice=True)

    def forward(self, fields: Fields) -> Tensor:
        assert fields.history is not None
        keys, mask = unrollable_history(fields.history, self.length)
        query = reshape(fields.history.query, 0, 0, -1)  # [B, N, W]
        interests = torch.cat(self.extract(keys, mask.unsqueeze(1)), 1)  # [B, T, W]
        if fields.penalties is not None:
            fields.penalties.append(self.auxiliary_weight * next_item_loss(interests, keys, mask))
        attention = masked_softmax(query @ (interests @ self.attention).transpose(1, 2), mask)  # [B, N, T]
        evolved = self.evolve(interests, self.tap(attention))[0]  # the newest state: [B, N, W]
        logits: Tensor = self.deep(fields, [fields.user], [fields.item, evolved, evolved * query])
        return logits


def next_item_loss(interests: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Return the auxiliary loss: each state must tell the history's next entry from a negative drawn from the batch.

    `interests` and `keys` are [B, T, W], and `mask` is [B, T]. All are newest first.
    """
    has_next = mask[:, 1:] > 0
    states = interests[:, 1:][has_next]
    positives = keys[:, :-1][has_next]
    entries = keys[mask > 0]
    if not len(states):
        return interests.new_zeros(())
    negatives = entries[torch.randint(len(entries), (len(states),))]
    return -(logsigmoid((states * positives).sum(1)) + logsigmoid(-(states * negatives).sum(1))).mean()
