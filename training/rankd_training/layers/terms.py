"""A linear layer as a sum of terms, so that what a request's candidates share is computed once."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rankd_training.layers.precision import like, to_bfloat16
from rankd_training.layers.shapes import join, reshape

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
    """The term `Σ_rks own[b,n,(r,k)] · shared[b,r,k,s] · weight[k,s,:]`. Given `shared`, it is linear in `own`."""

    own: Tensor  # [B, N, R·K]
    shared: Tensor  # [B, R, K, S]
    weight: Tensor  # [K, S, out]

    def folded(self) -> Tensor:
        """Each request's weights for `own`: [B, R·K, out]."""
        repeats, (count, inner, out) = int(self.shared.shape[1]), map(int, self.weight.shape)
        stack = reshape(self.shared, -1, count, inner).transpose(0, 1).contiguous() @ self.weight
        return reshape(stack.transpose(0, 1), -1, repeats * count, out).contiguous()

    def unfolded(self) -> Term:
        """For R = 1."""
        return Term((self.own.unsqueeze(3) * self.shared).flatten(2), self.weight.flatten(0, 1))


@dataclass(frozen=True)
class Terms:
    user: tuple[Term, ...] = ()
    item: tuple[Term, ...] = ()
    products: tuple[Product, ...] = ()

    def __add__(self, other: Terms) -> Terms:
        return Terms(self.user + other.user, self.item + other.item, self.products + other.products)

    def total(self, bias: Tensor | None, scale: Tensor | None = None) -> Tensor:
        """`scale · Σ terms + bias`: [B, N, out]. The scale goes into the weights, where an export folds it."""

        def scaled(weight: Tensor) -> Tensor:
            return to_bfloat16(weight) if scale is None else weight * scale

        def plus(term: Tensor) -> Tensor:
            return term if bias is None else term + like(bias, term)

        for x, weight in self.user:
            bias = plus(to_bfloat16(x) @ scaled(weight))
        terms = [Term(to_bfloat16(x), scaled(weight)) for x, weight in self.item]
        products = [
            Product(to_bfloat16(own), to_bfloat16(shared), scaled(weight)) for own, shared, weight in self.products
        ]
        fold = should_fold(terms[0].input)
        groups = [[Term(p.own, p.folded()) if fold else p.unfolded() for p in products], terms]
        for group in filter(None, groups):
            if torch.onnx.is_in_onnx_export():  # one product writes its result once; in training, joining costs more
                inputs, matrices = [term.input for term in group], [term.weight for term in group]
                group = [Term(join(inputs, 2), join(matrices, matrices[0].ndim - 2))]
            for x, weight in group:
                bias = plus(x @ weight)
        assert bias is not None
        return bias


class SplitLinear(nn.Module):
    """The terms of a linear layer on [user, item], from the user side [B, 1, ·] and the item side [B, N, ·]."""

    def __init__(self, user: int, item: int, out: int, fan_in: int | None = None) -> None:
        super().__init__()
        self.user = weights(user, out, fan_in=fan_in or user + item)
        self.item = weights(item, out, fan_in=fan_in or user + item)

    def forward(self, user: Tensor, item: Tensor) -> Terms:
        return Terms(user=(Term(user, self.user),), item=(Term(item, self.item),))
