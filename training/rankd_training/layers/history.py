"""The history as one more field of an interaction model, and as a sequence."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rankd_training.layers.attention import Attention
from rankd_training.layers.fields import Fields, History, Sizes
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
        user, item = sizes.names[: sizes.user], sizes.names[sizes.user :]
        self.names = [
            *(f"user.{name}" for name in user),
            *["history"] * (self.user - sizes.user),
            *(f"item.{name}" for name in item),
            *["history"] * attended,
        ]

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


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Over the last axis of [B, n, T], and 0 for padding."""
    mask = mask.unsqueeze(1)
    return (scores + (mask - 1) * 1e4).softmax(2) * mask


def full_length(history: History, length: int) -> tuple[Tensor, Tensor]:
    """The keys [B, T, H·D] and the mask. A graph has no loop, so for an export they are padded to a fixed length."""
    keys, mask = reshape(history.keys, 0, 0, -1), history.mask
    if not torch.onnx.is_in_onnx_export():
        return keys, mask
    return reshape(pad(keys, (0, 0, 0, length))[:, :length], 0, length, -1), reshape(
        pad(mask, (0, length))[:, :length], 0, length
    )
