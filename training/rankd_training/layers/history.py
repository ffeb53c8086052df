"""The history as one more field of an interaction model."""

from typing import Literal

import torch
from torch import Tensor, nn

from rankd_training.layers.attention import Attention
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.shapes import reshape

Pooling = Literal["attention", "sum", "none"]


class HistoryField(nn.Module):
    """Attended, it differs by candidate and joins the item side. Summed, it joins the user side."""

    def __init__(self, sizes: Sizes, pooling: Pooling | None, hidden: int) -> None:
        super().__init__()
        self.sizes = sizes
        attended = bool(sizes.history_fields) and pooling != "sum"
        self.attention = Attention(sizes.history_fields * sizes.dim, hidden) if attended else None
        self.user = sizes.user + (bool(sizes.history_fields) and not attended)
        self.item = sizes.item + attended

    def forward(self, fields: Fields) -> tuple[Tensor, Tensor]:
        """The user side [B, 1, U, D] and the item side [B, N, I, D]."""
        user, item, history = fields.user, fields.item, fields.history
        if history is None:
            return user, item
        # The scale keeps a long history from winning every max and swamping every pair.
        scale = self.sizes.history_length**-0.5
        if self.attention is None:
            pooled = history.mask.unsqueeze(1) @ history.keys.sum(2)
            return torch.cat([user, pooled.unsqueeze(2) * scale], 2), item
        pooled = reshape(self.attention(history), 0, 0, -1, self.sizes.dim).sum(2, keepdim=True)
        return user, torch.cat([item, pooled * scale], 2)
