"""A linear layer as a sum of terms, so that what a request's candidates share is computed once."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rankd_training.layers.shapes import join

FOLD_FROM = 16  # candidates a request; with fewer, forming products costs less than folding the weights


def weights(*shape: int, fan_in: int) -> nn.Parameter:
    """One block of a linear layer whose whole input is `fan_in` wide."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / fan_in**0.5)


def should_fold(item_side: Tensor) -> bool:
    return torch.onnx.is_in_onnx_export() or item_side.shape[1] >= FOLD_FROM


class Term(NamedTuple):
    input: Tensor  # [B, 1 or N, K]
    weight: Tensor  # [K, out]


class Product(NamedTuple):
    """The term `Σ_ks own[b,n,k] · shared[b,k,s] · weight[k,s,:]`. Given `shared`, it is linear in `own`."""

    own: Tensor  # [B, N, K]
    shared: Tensor  # [B, K, S]
    weight: Tensor  # [K, S, out]


@dataclass(frozen=True)
class Terms:
    user: tuple[Term, ...] = ()
    item: tuple[Term, ...] = ()
    products: tuple[Product, ...] = ()

    def __add__(self, other: "Terms") -> "Terms":
        return Terms(self.user + other.user, self.item + other.item, self.products + other.products)

    def total(self, bias: Tensor | None, scale: Tensor | None = None) -> Tensor:
        """`scale · Σ terms + bias`: [B, N, out]. The scale goes into the weights, where an export folds it."""

        def scaled(weight: Tensor) -> Tensor:
            return weight if scale is None else weight * scale

        def plus(term: Tensor) -> Tensor:
            return term if bias is None else term + (bias if bias.dtype == term.dtype else bias.to(term.dtype))

        for x, weight in self.user:
            bias = plus(x @ scaled(weight))
        inputs, matrices = [term.input for term in self.item], [term.weight for term in self.item]
        if self.products and should_fold(inputs[0]):
            # The user side becomes this request's weights.
            folded = [p.shared.transpose(0, 1) @ scaled(p.weight) for p in self.products]
            bias = plus(join([product.own for product in self.products], 2) @ join(folded, 0).transpose(0, 1))
        else:
            inputs += [(p.own.unsqueeze(3) * p.shared.unsqueeze(1)).flatten(2) for p in self.products]
            matrices += [p.weight.flatten(0, 1) for p in self.products]
        if torch.onnx.is_in_onnx_export():  # one product writes its result once; in training the copies cost more
            return plus(join(inputs, 2) @ scaled(join(matrices, 0)))
        for x, weight in zip(inputs[1:], matrices[1:], strict=True):
            bias = plus(x @ scaled(weight))
        return plus(inputs[0] @ scaled(matrices[0]))


class SplitLinear(nn.Module):
    """The terms of a linear layer on [user, item], from the user side [B, 1, ·] and the item side [B, N, ·]."""

    def __init__(self, user: int, item: int, out: int, fan_in: int | None = None) -> None:
        super().__init__()
        self.user = weights(user, out, fan_in=fan_in or user + item)
        self.item = weights(item, out, fan_in=fan_in or user + item)

    def forward(self, user: Tensor, item: Tensor) -> Terms:
        return Terms(user=(Term(user, self.user),), item=(Term(item, self.item),))
