"""A linear layer is written here as a sum of terms, so that what a request's candidates share is computed once.

`[user, item] @ W` equals `user @ W_user + item @ W_item`, and the first term has one row for each request instead of N.
A model lists its first layer's terms in a `Terms`. The MLP adds them up, together with its own bias and scale.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rankd_training.layers.precision import cast_like, to_bfloat16
from rankd_training.layers.shapes import join, reshape

FOLD_FROM = 16  # With fewer candidates a request, forming the products costs less than folding the weights.


def weights(*shape: int, fan_in: int) -> nn.Parameter:
    """Make one block of a linear layer's weights, initialised for a layer whose whole input is `fan_in` wide."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / fan_in**0.5)


def should_fold(item_side: Tensor) -> bool:
    """Say whether to fold the user side into the weights for these candidates [B, N, …]. An export always does."""
    return torch.onnx.is_in_onnx_export() or item_side.shape[1] >= FOLD_FROM


class Term(NamedTuple):
    """The term `input @ weight`."""

    input: Tensor  # [B, 1 or N, K]
    weight: Tensor  # [K, out], or [B, K, out] if each request has its own


class Product(NamedTuple):
    """The term of a linear layer that reads products of item values and user values.

    It is `Σ_rks item[b, n, (r, k)] · user[b, r, k, s] · weight[k, s, :]`. Each of K item values is multiplied by S user
    values, and R such sets share the weights. The sum over s does not depend on the candidate, so it can be taken once
    a request. That is called folding the user side into the weights, and it leaves a layer with S times fewer inputs.
    """

    item: Tensor  # [B, N, R·K]
    user: Tensor  # [B, R, K, S]
    weight: Tensor  # [K, S, out]

    def folded(self) -> Term:
        """Return the term with each request's own weights [B, R·K, out]. `export.matmuls` looks for these steps."""
        sets = int(self.user.shape[1])
        item_values, user_values, out = map(int, self.weight.shape)
        stack = reshape(self.user, -1, item_values, user_values).transpose(0, 1).contiguous() @ self.weight
        return Term(self.item, reshape(stack.transpose(0, 1), -1, sets * item_values, out).contiguous())

    def unfolded(self) -> Term:
        """Return the term with all K·S products formed for each candidate. R must be 1."""
        return Term((self.item.unsqueeze(3) * self.user).flatten(2), self.weight.flatten(0, 1))


@dataclass(frozen=True)
class Terms:
    """The terms of one linear layer, not yet computed. At least one must be in `item`."""

    user: tuple[Term, ...] = ()
    item: tuple[Term, ...] = ()
    products: tuple[Product, ...] = ()

    def __add__(self, other: Terms) -> Terms:
        return Terms(self.user + other.user, self.item + other.item, self.products + other.products)

    def total(self, bias: Tensor | None, scale: Tensor | None = None) -> Tensor:
        """Return `scale · Σ terms + bias`, of shape [B, N, out].

        The scale is applied to the weights, where an export turns it into a constant.
        """

        def scaled(weight: Tensor) -> Tensor:
            return to_bfloat16(weight) if scale is None else weight * scale

        result = bias
        for x, weight in self.user:  # These come first, while the sum still has one row for each request.
            result = _accumulate(result, to_bfloat16(x) @ scaled(weight))
        item_terms = [Term(to_bfloat16(x), scaled(weight)) for x, weight in self.item]
        products = [
            Product(to_bfloat16(item), to_bfloat16(user), scaled(weight)) for item, user, weight in self.products
        ]
        fold = should_fold(item_terms[0].input)
        product_terms = [product.folded() if fold else product.unfolded() for product in products]
        for terms in (product_terms, item_terms):
            for x, weight in _merged_for_export(terms):
                result = _accumulate(result, x @ weight)
        assert result is not None
        return result


def _accumulate(so_far: Tensor | None, term: Tensor) -> Tensor:
    return term if so_far is None else term + cast_like(so_far, term)


def _merged_for_export(terms: list[Term]) -> list[Term]:
    """In an export, concatenate the terms into one matrix product, which writes its result only once.

    In training the concatenation would cost more than it saves.
    """
    if not terms or not torch.onnx.is_in_onnx_export():
        return terms
    inputs, matrices = [term.input for term in terms], [term.weight for term in terms]
    return [Term(join(inputs, 2), join(matrices, matrices[0].ndim - 2))]


class SplitLinear(nn.Module):
    """A linear layer over `[user, item]` that keeps the two sides apart. It has no bias."""

    def __init__(self, user: int, item: int, out: int, fan_in: int | None = None) -> None:
        """`user` and `item` are the sides' widths. Give `fan_in` if the layer has other terms besides these two."""
        super().__init__()
        self.user = weights(user, out, fan_in=fan_in or user + item)
        self.item = weights(item, out, fan_in=fan_in or user + item)

    def forward(self, user: Tensor, item: Tensor) -> Terms:
        """Return the terms for the user side [B, 1, ·] and the item side [B, N, ·]."""
        return Terms(user=(Term(user, self.user),), item=(Term(item, self.item),))
