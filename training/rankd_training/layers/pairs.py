"""This module forms pairs of fields for the feature-interaction models.

Pairs are grouped in blocks by the sides of their members, so that those within the user side are formed once a request.
"""

from collections.abc import Callable, Iterable
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from rankd_training.layers.shapes import total
from rankd_training.layers.terms import should_fold


class PairBlock(NamedTuple):
    """P pairs whose first members are all of one side, as are their second members."""

    a: Tensor  # [B, 1 or N, P, ·]: the first member of each pair
    b: Tensor  # [B, 1 or N, P, ·]: the second member
    numbers: Tensor  # [P]: each pair's index in `FieldPairs.pairs`
    user_by_item: bool  # whether `a` is of the user side and `b` of the item side


class PairProducts(NamedTuple):
    """The product of each block of pairs."""

    per_request: list[Tensor]  # [B, 1, P, …]: the block within the user side, if there is one
    per_candidate: list[Tensor]  # [B, N, P, …]: the blocks that involve the item side

    def total(self) -> Tensor:
        """Sum products that are one number a pair, giving [B, N]."""
        first, *others = map(total, self.per_request + self.per_candidate)
        return sum(others, first)


class FieldPairs:
    """A fixed choice of pairs among `user` + `item` fields, which are numbered user side first.

    By default the pairs are all i < j. For a field-aware model, `partners` is the number of embeddings that each field
    has in a row, and a pair takes each member's embedding for the other member.
    """

    def __init__(self, user: int, item: int, pairs: Iterable[tuple[int, int]] | None = None, partners: int = 0) -> None:
        self.pairs = list(combinations(range(user + item), 2) if pairs is None else pairs)
        self.user_pairs = sum(max(pair) < user for pair in self.pairs)  # how many lie within the user side
        self.item_pairs = len(self.pairs) - self.user_pairs  # how many involve the item side

        def index_in_side(field: int, partner: int) -> int:
            index = field if field < user else field - user
            return index * partners + partner if partners else index

        # A block's key says for each member whether it is of the item side.
        self._blocks: dict[tuple[bool, bool], list[tuple[int, int, int]]] = {}
        for number, (i, j) in enumerate(self.pairs):
            block = self._blocks.setdefault((i >= user, j >= user), [])
            block.append((index_in_side(i, j), index_in_side(j, i), number))

    def map(self, user: Tensor, item: Tensor, product: Callable[[PairBlock], Tensor]) -> PairProducts:
        """Apply `product` to each block of pairs of the user side [B, 1, U, ·] and the item side [B, N, I, ·]."""
        products = PairProducts([], [])
        for (a_is_item, b_is_item), pairs in self._blocks.items():
            a_index, b_index, numbers = (torch.tensor(column) for column in zip(*pairs, strict=True))
            a = (item if a_is_item else user).index_select(2, a_index)
            b = (item if b_is_item else user).index_select(2, b_index)
            results = products.per_candidate if a_is_item or b_is_item else products.per_request
            results.append(product(PairBlock(a, b, numbers, user_by_item=b_is_item and not a_is_item)))
        return products


def inner(block: PairBlock) -> Tensor:
    """Return `⟨a, b⟩`, of shape [B, 1 or N, P]."""
    return total(block.a * block.b)


def elementwise(block: PairBlock) -> Tensor:
    """Return `a ⊙ b`, of shape [B, 1 or N, P, D]."""
    return block.a * block.b


def tensor_product(block: PairBlock, tensor: Tensor) -> Tensor:
    """Return `aᵀ M b` for each slice M of `tensor` [D, slices, D], of shape [B, 1 or N, P, slices]."""
    left: Tensor = (block.a @ tensor.flatten(1)).unflatten(3, tensor.shape[1:])
    if block.user_by_item and should_fold(block.b):  # Each pair is then one matrix product over all candidates.
        return (block.b.transpose(1, 2) @ left.squeeze(1).transpose(2, 3)).transpose(1, 2)
    return total(left * block.b.unsqueeze(3))


def bi_interaction(user: Tensor, item: Tensor) -> Tensor:
    """Return `Σ_{i<j} e_i ⊙ e_j` [B, N, D], from the user side [B, 1, U, D] and the item side [B, N, I, D].

    It takes linear time, by FM's identity: the sum is half of `(Σ e_i)² − Σ e_i²`.
    """
    return ((user.sum(2) + item.sum(2)).square() - user.square().sum(2) - item.square().sum(2)) / 2


def tiled(user: Tensor, item: Tensor) -> Tensor:
    """Repeat the user side for each candidate, and concatenate both sides along axis 2.

    This gives up the sharing, so it is for layers in which every field comes to depend on the candidate.
    """
    return torch.cat([user.expand(-1, item.shape[1], *[-1] * (user.ndim - 2)), item], 2)
