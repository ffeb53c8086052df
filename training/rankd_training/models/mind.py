"""MIND (Li et al. 2019) groups the history into interests by capsule routing, and the candidate attends to them."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.shapes import reshape
from rankd_training.layers.tower import Tower
from rankd_training.models.network import Network, SequenceConfig


class CapsuleRouting(nn.Module):
    """Behaviour-to-interest dynamic routing groups the history's entries into K interest capsules."""

    start: Tensor  # [K, T]: the initial routing logits

    def __init__(self, width: int, length: int, interests: int, rounds: int) -> None:
        super().__init__()
        self.rounds = rounds
        self.mapping = nn.Parameter(torch.eye(width))  # the paper's shared bilinear mapping
        self.register_buffer("start", torch.randn(interests, length))  # They are drawn once, so that scores repeat.

    def forward(self, keys: Tensor, mask: Tensor) -> Tensor:
        """Return interests [B, K, W], from `keys` [B, T, W]. Only the last round passes gradients."""
        votes = (keys @ self.mapping) * mask.unsqueeze(2)
        logits = self.start[:, : keys.shape[1]].unsqueeze(0)
        for _ in range(self.rounds - 1):
            interests = squash(logits.softmax(1) @ votes.detach())
            logits = logits + interests @ votes.detach().transpose(1, 2)
        return squash(logits.softmax(1) @ votes)


def squash(z: Tensor) -> Tensor:
    """Scale each capsule of `z` [B, K, W] to the length `|z|² / (1 + |z|²)`."""
    squared_norm = z.square().sum(2, keepdim=True)
    return z * (squared_norm + 1e-12).sqrt() / (1 + squared_norm)


class MIND(Network):
    """The logit is `MLP([e, v, v ⊙ q])`, where q is the candidate and v its attention over the user's interests."""

    class Config(SequenceConfig):
        interests: PositiveInt = 4
        """The number of interest capsules that the history is grouped into."""
        rounds: PositiveInt = 3
        """The number of iterations of dynamic routing."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        width = sizes.history_fields * sizes.dim
        self.routing = CapsuleRouting(width, sizes.history_length, config.interests, config.rounds)
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + 2 * width
        self.deep = Tower(sizes, user, item, config.hidden, config.dropout, dice=True)

    def forward(self, fields: Fields) -> Tensor:
        history = fields.history
        assert history is not None
        interests = self.routing(reshape(history.keys, 0, 0, -1), history.mask)  # [B, K, W]
        query = reshape(history.query, 0, 0, -1)  # [B, N, W]
        attended = (query @ interests.transpose(1, 2)).softmax(2) @ interests
        logits: Tensor = self.deep(fields, [fields.user], [fields.item, attended, attended * query])
        return logits
