"""MIND (Li et al. 2019) groups the history into interests by capsule routing, and the candidate attends to them."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.shapes import reshape
from rankd_training.layers.tower import Tower
from rankd_training.models.network import Network, SequenceConfig


class Routing(nn.Module):
    start: Tensor

    def __init__(self, width: int, length: int, interests: int, rounds: int) -> None:
        super().__init__()
        self.rounds, self.mapping = rounds, nn.Parameter(torch.eye(width))
        self.register_buffer("start", torch.randn(interests, length))  # drawn once, so that scores repeat

    def forward(self, keys: Tensor, mask: Tensor) -> Tensor:
        """Interests [B, K, W], from keys [B, T, W]."""
        votes, logits = (keys @ self.mapping) * mask.unsqueeze(2), self.start[:, : keys.shape[1]].unsqueeze(0)
        for _ in range(self.rounds - 1):
            logits = logits + squash(logits.softmax(1) @ votes.detach()) @ votes.detach().transpose(1, 2)
        return squash(logits.softmax(1) @ votes)


def squash(z: Tensor) -> Tensor:
    square = z.square().sum(2, keepdim=True)
    return z * (square + 1e-12).sqrt() / (1 + square)


class MIND(Network):
    class Config(SequenceConfig):
        interests: PositiveInt = 4
        """The number of interest capsules that the history is grouped into."""
        rounds: PositiveInt = 3
        """The number of iterations of dynamic routing."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        width = sizes.history_fields * sizes.dim
        self.routing = Routing(width, sizes.history_length, config.interests, config.rounds)
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + 2 * width
        self.deep = Tower(sizes, user, item, config.hidden, config.dropout, dice=True)

    def forward(self, fields: Fields) -> Tensor:
        history = fields.history
        assert history is not None
        interests, query = self.routing(reshape(history.keys, 0, 0, -1), history.mask), reshape(history.query, 0, 0, -1)
        attended = (query @ interests.transpose(1, 2)).softmax(2) @ interests
        logits: Tensor = self.deep(fields, [fields.user], [fields.item, attended, attended * query])
        return logits
