"""Cross adds a linear term to an MLP over the embeddings and a chosen product of chosen pairs of fields."""

from itertools import permutations, product
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import FieldPairs, PairBlock, elementwise, inner, through
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepConfig, OverFields

Product = Literal["inner", "bilinear", "tensor", "field_aware", "elementwise", "elementwise_tensor"]


class PairProduct(nn.Module):
    """`width` values for each pair."""

    def __init__(self, kind: Product, pairs: int, dim: int, slices: int) -> None:
        super().__init__()
        self.kind, self.width = kind, dim if "elementwise" in kind else slices if kind == "tensor" else 1
        if kind in ("bilinear", "tensor"):
            self.tensor = weights(dim, self.width, dim, fan_in=dim)
        elif kind in ("field_aware", "elementwise_tensor"):  # they turn an embedding into the one for its partner
            self.left, self.right = (
                nn.Parameter(weights(pairs, dim, dim, fan_in=dim) / 2 + torch.eye(dim)) for _ in range(2)
            )

    def forward(self, block: PairBlock) -> Tensor:
        if self.kind in ("bilinear", "tensor"):
            return through(block, self.tensor)
        if self.kind in ("field_aware", "elementwise_tensor"):
            a, b = _turned(block.a, self.left[block.numbers]), _turned(block.b, self.right[block.numbers])
            block = block._replace(a=a, b=b)
        return elementwise(block) if "elementwise" in self.kind else inner(block)


def _turned(x: Tensor, matrices: Tensor) -> Tensor:
    return (x.transpose(1, 2) @ matrices).transpose(1, 2)


class Cross(OverFields):
    class Config(DeepConfig):
        pairs: Literal["all", "triangle", "user_item", "none"] = "user_item"
        """Which pairs of fields are multiplied: each user field with each item field (`"user_item"`), every pair once
        (`"triangle"`), every pair in both orders (`"all"`), or `"none"`.
        """
        product: Product = "elementwise"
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
        across = product(fields[: self.users], fields[self.users :])
        chosen = {"all": list(permutations(fields, 2)), "triangle": None, "user_item": list(across), "none": []}
        self.pairs = FieldPairs(self.users, self.items, chosen[config.pairs])
        self.product = PairProduct(config.product, len(self.pairs.pairs), sizes.dim, config.slices)
        self.deep = self.tower(config, self.pairs.shared * self.product.width, self.pairs.own * self.product.width)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        shared, own = self.pairs.map(user, item, self.product)
        logits: Tensor = self.deep(fields, [user, *shared], [item, *own])
        return logits
