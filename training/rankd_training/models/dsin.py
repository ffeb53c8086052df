"""DSIN (Feng et al. 2019) has self-attention within each session, a BiLSTM over the sessions, and attention to both."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd.clock import MINUTE
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.history import masked_softmax
from rankd_training.layers.recurrent import LSTM
from rankd_training.layers.shapes import reshape
from rankd_training.layers.terms import weights
from rankd_training.layers.tower import Tower
from rankd_training.models.network import Network, SequenceConfig


class SessionInterests(nn.Module):
    """Bias encoding, one block of self-attention that all sessions share, and the mean of each session."""

    def __init__(self, width: int, sessions: int, length: int, heads: int) -> None:
        super().__init__()
        self.heads, inner = heads, heads * max(1, width // heads)
        self.session, self.position, self.channel = (nn.Parameter(torch.zeros(n)) for n in (sessions, length, width))
        self.project, self.merge = weights(3, width, inner, fan_in=width), weights(inner, width, fan_in=inner)
        self.feed = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.scale = (inner // heads) ** -0.5

    def forward(self, keys: Tensor, members: Tensor) -> Tensor:
        """[B, S, W], from keys [B, T, W] and `members` [B, S, T], which is 1 where an entry is in a session."""
        position = ((members.cumsum(2) - 1) * members).sum(1).long()
        x = keys + (self.session @ members + self.position[position]).unsqueeze(2) + self.channel
        query, key, value = (reshape(x @ self.project[k], 0, 0, self.heads, -1).transpose(1, 2) for k in range(3))
        apart = (members.transpose(1, 2) @ members - 1).unsqueeze(1) * 1e4
        attended = (query @ key.transpose(2, 3) * self.scale + apart).softmax(3) @ value
        x = x + reshape(attended.transpose(1, 2), 0, 0, -1) @ self.merge
        interests: Tensor = members @ (x + self.feed(x)) / members.sum(2, keepdim=True).clamp(min=1)
        return interests


class DSIN(Network):
    class Config(SequenceConfig):
        sessions: PositiveInt = 5
        """The number of the history's latest sessions that the model reads. A session ends at a pause of 30 minutes."""
        heads: PositiveInt = 2
        """The number of heads of the self-attention within a session."""

        def session_gap(self) -> int:
            return 30 * MINUTE

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        width, self.sessions = sizes.history_fields * sizes.dim, config.sessions
        self.interests = SessionInterests(width, config.sessions, sizes.history_length, config.heads)
        self.onward, self.backward = LSTM(width), LSTM(width)
        self.activations = weights(2, width, width, fan_in=width)
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + 2 * width
        self.deep = Tower(sizes, user, item, config.hidden, config.dropout, dice=True)

    def forward(self, fields: Fields) -> Tensor:
        history, newest_first = fields.history, range(self.sessions)
        assert history is not None and history.sessions is not None
        members = (history.sessions.unsqueeze(1) == torch.arange(self.sessions).unsqueeze(1)) * history.mask.unsqueeze(
            1
        )
        interests, present = self.interests(reshape(history.keys, 0, 0, -1), members), members.amax(2)
        linked = self.onward(interests, present, newest_first[::-1]) + self.backward(interests, present, newest_first)
        query = reshape(history.query, 0, 0, -1)
        attended = [
            masked_softmax(query @ (x @ self.activations[k]).transpose(1, 2), present) @ x
            for k, x in enumerate((interests, linked))
        ]
        logits: Tensor = self.deep(fields, [fields.user], [fields.item, *attended])
        return logits
