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
    """The session interest extractor applies bias encoding and self-attention, and takes each session's mean.

    All S sessions share one block of self-attention. It runs over the whole history at once, with a mask that keeps
    each entry to its own session.
    """

    def __init__(self, width: int, sessions: int, length: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        head_width = max(1, width // heads)
        self.scale = head_width**-0.5
        # Bias encoding has one bias for each session, each position within a session, and each channel.
        self.session = nn.Parameter(torch.zeros(sessions))
        self.position = nn.Parameter(torch.zeros(length))
        self.channel = nn.Parameter(torch.zeros(width))
        self.project = weights(3, width, heads * head_width, fan_in=width)  # query, key and value
        self.merge = weights(heads * head_width, width, fan_in=heads * head_width)
        self.feed = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, keys: Tensor, members: Tensor) -> Tensor:
        """Return interests [B, S, W], from `keys` [B, T, W]. `members` [B, S, T] is 1 for each session's entries."""
        position = ((members.cumsum(2) - 1) * members).sum(1).long()
        x = keys + (self.session @ members + self.position[position]).unsqueeze(2) + self.channel
        query, key, value = (reshape(x @ self.project[k], 0, 0, self.heads, -1).transpose(1, 2) for k in range(3))
        session_mask = (members.transpose(1, 2) @ members - 1).unsqueeze(1) * 1e4  # 0 within a session
        attended = (query @ key.transpose(2, 3) * self.scale + session_mask).softmax(3) @ value
        x = x + reshape(attended.transpose(1, 2), 0, 0, -1) @ self.merge
        interests: Tensor = members @ (x + self.feed(x)) / members.sum(2, keepdim=True).clamp(min=1)
        return interests


class DSIN(Network):
    """The logit is `MLP([e, attention(q, interests), attention(q, BiLSTM(interests))])`, where q is the candidate.

    There is one interest for each of the history's latest S sessions.
    """

    class Config(SequenceConfig):
        sessions: PositiveInt = 5
        """The number of the history's latest sessions that the model reads. A session ends at a pause of 30 minutes."""
        heads: PositiveInt = 2
        """The number of heads of the self-attention within a session."""

        def session_gap(self) -> int:
            return 30 * MINUTE

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.sessions = config.sessions
        width = sizes.history_fields * sizes.dim
        self.interests = SessionInterests(width, config.sessions, sizes.history_length, config.heads)
        self.onward = LSTM(width)
        self.backward = LSTM(width)
        self.activations = weights(2, width, width, fan_in=width)  # the matrices of the paper's two activation units
        user, item = sizes.user * sizes.dim, sizes.item * sizes.dim + 2 * width
        self.deep = Tower(sizes, user, item, config.hidden, config.dropout, dice=True)

    def forward(self, fields: Fields) -> Tensor:
        history = fields.history
        assert history is not None and history.sessions is not None
        in_session = history.sessions.unsqueeze(1) == torch.arange(self.sessions).unsqueeze(1)
        members = in_session * history.mask.unsqueeze(1)  # [B, S, T]
        interests = self.interests(reshape(history.keys, 0, 0, -1), members)  # [B, S, W]
        present = members.amax(2)  # [B, S]: 0 for a session that the history does not have
        newest_first = range(self.sessions)
        states = self.onward(interests, present, newest_first[::-1]) + self.backward(interests, present, newest_first)
        query = reshape(history.query, 0, 0, -1)
        attended = [
            masked_softmax(query @ (x @ self.activations[k]).transpose(1, 2), present) @ x
            for k, x in enumerate((interests, states))
        ]
        logits: Tensor = self.deep(fields, [fields.user], [fields.item, *attended])
        return logits
