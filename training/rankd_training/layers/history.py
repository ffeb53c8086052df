"""Models read the history in two ways: pooled into one more field, or as a sequence with padding."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rankd_training.layers.attention import TargetAttention
from rankd_training.layers.fields import Fields, History, Sizes
from rankd_training.layers.shapes import reshape

Pooling = Literal["attention", "sum", "none"]


class HistoryField(nn.Module):
    """Pools the history into one embedding, and appends it to the fields.

    With attention, that embedding differs by candidate and joins the item side. A sum joins the user side.
    """

    def __init__(self, sizes: Sizes, pooling: Pooling | None, hidden: int) -> None:
        super().__init__()
        self.sizes = sizes
        attended = bool(sizes.history_fields) and pooling != "sum"
        summed = bool(sizes.history_fields) and pooling == "sum"
        self.attention = TargetAttention(sizes.history_fields * sizes.dim, hidden) if attended else None
        self.user_fields = sizes.user + summed
        self.item_fields = sizes.item + attended
        user_names = [f"user.{name}" for name in sizes.names[: sizes.user]] + (["history"] if summed else [])
        item_names = [f"item.{name}" for name in sizes.names[sizes.user :]] + (["history"] if attended else [])
        self.names = user_names + item_names

    def forward(self, fields: Fields) -> tuple[Tensor, Tensor]:
        """Return the user side [B, 1, U, D] and the item side [B, N, I, D], one of which now ends in the history."""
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
    """Take the softmax over the last axis of `scores` [B, N, T]. The result is 0 wherever `mask` [B, T] is."""
    mask = mask.unsqueeze(1)
    return (scores + (mask - 1) * 1e4).softmax(2) * mask


def unrollable_history(history: History, length: int) -> tuple[Tensor, Tensor]:
    """Return the keys [B, T, W] and the mask [B, T] for a recurrent layer.

    The exported graph has no loop, so in an export they are padded to the fixed `length` that it unrolls.
    """
    keys, mask = reshape(history.keys, 0, 0, -1), history.mask
    if torch.onnx.is_in_onnx_export():
        keys = reshape(pad(keys, (0, 0, 0, length))[:, :length], 0, length, -1)
        mask = reshape(pad(mask, (0, length))[:, :length], 0, length)
    return keys, mask
