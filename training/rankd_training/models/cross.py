"""Cross adds a linear term to an MLP over the embeddings and a chosen product of chosen pairs of fields."""

from collections.abc import Iterable
from itertools import combinations, permutations, product
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairBlock, elementwise, inner, tensor_product
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepConfig, OverFields

ProductKind = Literal["inner", "bilinear", "tensor", "field_aware", "elementwise", "elementwise_tensor"]


class PairProduct(nn.Module):
    """Multiplies the two members of each pair in the chosen way, which gives `width` values for a pair."""

    def __init__(self, kind: ProductKind, pairs: int, dim: int, slices: int) -> None:
        super().__init__()
        self.kind = kind
        self.width = {"elementwise": dim, "elementwise_tensor": dim, "tensor": slices}.get(kind, 1)
        if kind in ("bilinear", "tensor"):
            self.tensor = weights(dim, self.width, dim, fan_in=dim)
        elif kind in ("field_aware", "elementwise_tensor"):
            # These matrices turn a field's embedding into the one for its partner. They start near the identity.
            self.left = nn.Parameter(weights(pairs, dim, dim, fan_in=dim) / 2 + torch.eye(dim))
            self.right = nn.Parameter(weights(pairs, dim, dim, fan_in=dim) / 2 + torch.eye(dim))

    def forward(self, block: PairBlock) -> Tensor:
        """Return [B, 1 or N, P, width]. An inner product has no last axis."""
        if self.kind in ("bilinear", "tensor"):
            return tensor_product(block, self.tensor)
        if self.kind in ("field_aware", "elementwise_tensor"):
            a = _project(block.a, self.left[block.numbers])
            b = _project(block.b, self.right[block.numbers])
            block = block._replace(a=a, b=b)
        return elementwise(block) if "elementwise" in self.kind else inner(block)


def _project(members: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each pair's member [B, 1 or N, P, D] by that pair's matrix [P, D, D]."""
    return (members.transpose(1, 2) @ matrices).transpose(1, 2)


class Cross(OverFields):
    """The logit is `linear + MLP([e, product(e_i, e_j) for the chosen pairs])`."""

    class Config(DeepConfig):
        pairs: Literal["all", "triangle", "user_item", "none"] = "user_item"
        """Which pairs of fields are multiplied: each user field with each item field (`"user_item"`), every pair once
        (`"triangle"`), every pair in both orders (`"all"`), or `"none"`.
        """
        product: ProductKind = "elementwise"
        """How a pair `a`, `b` is multiplied: `a ⊙ b` (`"elementwise"`), `⟨a, b⟩` (`"inner"`), or `aᵀ W b` with one
        shared matrix (`"bilinear"`) or several (`"tensor"`). `"field_aware"` and `"elementwise_tensor"` are the inner
        and the element-wise product after `a` and `b` have each passed through a matrix of that pair's own.
        """
        slices: PositiveInt = 4
        """The number of matrices of the `"tensor"` product, each of which gives one value for a pair. Other products
        ignore it.
        """

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        fields = range(self.users + self.items)
        choices: dict[str, Iterable[tuple[int, int]]] = {
            "all": permutations(fields, 2),
            "triangle": combinations(fields, 2),
            "user_item": product(fields[: self.users], fields[self.users :]),
            "none": [],
        }
        self.pairs = FieldPairs(self.users, self.items, choices[config.pairs])
        self.product = PairProduct(config.product, len(self.pairs.pairs), sizes.dim, config.slices)
        width = self.product.width
        self.deep = self.tower(config, self.pairs.user_pairs * width, self.pairs.item_pairs * width)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        user_products, item_products = self.pairs.map(user, item, self.product)
        logits: Tensor = self.deep(fields, [user, *user_products], [item, *item_products])
        return logits
