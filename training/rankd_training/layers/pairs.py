"""Pairs of fields, in blocks by side, so that those within the user side are formed once a request."""

from collections.abc import Callable, Iterable
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from rankd_training.layers.shapes import total
from rankd_training.layers.terms import should_fold


class PairBlock(NamedTuple):
    """P pairs. Each member is [B, 1 or N, P, ·]."""

    a: Tensor
    b: Tensor
    numbers: Tensor  # [P]: each pair's place among all
    one_sided: bool  # `a` is the request's and `b` each candidate's


class Sides(NamedTuple):
    """Tensors that a request's candidates share, [B, 1, …], and those of each candidate, [B, N, …]."""

    shared: list[Tensor]
    own: list[Tensor]

    def total(self) -> Tensor:
        """[B, N], from parts [B, ·, P]."""
        first, *others = map(total, self.shared + self.own)
        return sum(others, first)


class FieldPairs:
    """Fields are numbered user side first. By default the pairs are all i < j.

    With `partners`, a side holds that many embeddings for each field in a row, and a pair takes the one for the other.
    """

    def __init__(self, user: int, item: int, pairs: Iterable[tuple[int, int]] | None = None, partners: int = 0) -> None:
        self.pairs = list(combinations(range(user + item), 2) if pairs is None else pairs)
        self.shared = sum(max(pair) < user for pair in self.pairs)
        self.own = len(self.pairs) - self.shared
        self._blocks: dict[tuple[bool, bool], list[tuple[int, int, int]]] = {}

        def place(field: int, other: int) -> int:
            within = field if field < user else field - user
            return within * partners + other if partners else within

        for number, (i, j) in enumerate(self.pairs):
            self._blocks.setdefault((i >= user, j >= user), []).append((place(i, j), place(j, i), number))

    def map(self, user: Tensor, item: Tensor, product: Callable[[PairBlock], Tensor]) -> Sides:
        """From [B, 1, U, ·] and [B, N, I, ·]."""
        result, sides = Sides([], []), (user, item)
        for (left, right), pairs in self._blocks.items():
            a, b, numbers = (torch.tensor(column) for column in zip(*pairs, strict=True))
            block = PairBlock(sides[left].index_select(2, a), sides[right].index_select(2, b), numbers, right > left)
            result[left or right].append(product(block))
        return result


def inner(block: PairBlock) -> Tensor:
    return total(block.a * block.b)


def elementwise(block: PairBlock) -> Tensor:
    return block.a * block.b


def through(block: PairBlock, tensor: Tensor) -> Tensor:
    """`aᵀ T b` for each slice of T [D, m, D]: [B, ·, P, m]."""
    left: Tensor = (block.a @ tensor.flatten(1)).unflatten(3, tensor.shape[1:])
    if block.one_sided and should_fold(block.b):  # one product for each pair, over all candidates
        return (block.b.transpose(1, 2) @ left.squeeze(1).transpose(2, 3)).transpose(1, 2)
    return total(left * block.b.unsqueeze(3))


def pooled_pairs(user: Tensor, item: Tensor) -> Tensor:
    """`Σ_{i<j} e_i ⊙ e_j` in linear time: [B, N, D]."""
    return ((user.sum(2) + item.sum(2)).square() - user.square().sum(2) - item.square().sum(2)) / 2


def tiled(user: Tensor, item: Tensor) -> Tensor:
    """Both sides along axis 2, for layers in which every field depends on the candidate."""
    return torch.cat([user.expand(-1, item.shape[1], *[-1] * (user.ndim - 2)), item], 2)
