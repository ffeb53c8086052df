"""FiBiNET's bilinear interaction of pairs of fields, and the linear layer over those pairs.

Pairs come in three blocks, because each has its own cheapest way to be computed: user × user is the same for all
candidates, user × item is linear in the item, and only item × item has to be formed for each candidate.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rankd_training.layers.fields import Fields
from rankd_training.layers.precision import to_bfloat16
from rankd_training.layers.senet import Basis, Gates
from rankd_training.layers.shapes import identity, reshape
from rankd_training.layers.terms import Product, Term, Terms, weights

Kind = Literal["all", "each", "interaction"]
CENTRE = 0.3


class BilinearBlock(NamedTuple):
    """Holds some pairs i < j of fields, which are numbered user side first, and the index of each pair's matrix."""

    left: NDArray[np.intp]
    right: NDArray[np.intp]
    matrix: NDArray[np.intp]


def blocks(user: int, item: int, kind: Kind) -> tuple[BilinearBlock, BilinearBlock, BilinearBlock]:
    """Return the user × user, user × item and item × item pairs."""
    left, right = np.triu_indices(user + item, 1)
    matrix = {"all": left * 0, "each": left, "interaction": np.arange(len(left))}[kind]
    uu, ui, ii = (
        BilinearBlock(left[mask], right[mask], matrix[mask])
        for mask in (right < user, (left < user) & (right >= user), left >= user)
    )
    return uu, ui, ii


def centred(fields: Fields) -> Fields:
    """Treat the embeddings as offsets from a constant.

    L2 then pulls a rare value towards that constant and not to zero, where it would switch off all of its pairs.
    """
    return fields._replace(user=fields.user + CENTRE, item=fields.item + CENTRE)


class BilinearPairs(NamedTuple):
    """Holds the interactions `p_ij = (e_i W) ⊙ e_j`. A side with one field has no pairs of its own."""

    user: Tensor | None  # [B, 1, U(U−1)/2, D]
    item: Tensor | None  # [B, N, I(I−1)/2, D]
    left: Tensor  # [B, 1, U, I·D]: the `e_i W` of each user × item pair
    right: Tensor  # [B, N, I, D]: their `e_j`


class Bilinear(nn.Module):
    """The bilinear interaction layer. It has one `W` for all pairs, one for each left field, or one for each pair."""

    def __init__(self, user: int, item: int, dim: int, kind: Kind) -> None:
        super().__init__()
        self.users, self.dim, self.blocks = user, dim, blocks(user, item, kind)
        count = 1 + max(int(block.matrix.max()) for block in self.blocks if len(block.matrix))
        self.weight = weights(count, dim, dim, fan_in=dim)

    def forward(self, user: Tensor, item: Tensor) -> BilinearPairs:
        """Return the pairs of the user side [B, 1, U, D] and the item side [B, N, I, D]."""
        uu, ui, ii = self.blocks
        left = reshape(self._left(user, ui, 0), 0, 0, self.users, -1)
        return BilinearPairs(self._within(user, uu, 0), self._within(item, ii, self.users), left, item)

    def _within(self, e: Tensor, block: BilinearBlock, first: int) -> Tensor | None:
        return (
            self._left(e, block, first) * e.index_select(2, torch.tensor((block.right - first).tolist()))
            if len(block.left)
            else None
        )

    def _left(self, e: Tensor, block: BilinearBlock, first: int) -> Tensor:
        """Return `e_i W` for each pair of the block, computing each distinct product once."""
        products = list(zip((block.left - first).tolist(), block.matrix.tolist(), strict=True))
        distinct = {product: k for k, product in enumerate(dict.fromkeys(products))}
        fields, matrices = (torch.tensor(column) for column in zip(*distinct, strict=True))
        by_field = e.permute(2, 0, 1, 3).index_select(0, fields)
        result = (reshape(by_field, 0, -1, self.dim) @ self.weight[matrices]).view_as(by_field).permute(1, 2, 0, 3)
        return result.index_select(2, torch.tensor([distinct[product] for product in products]))


class PairLinear(nn.Module):
    """Gives the terms of a linear layer over all pairs, which are plain or gated as `a_i a_j p_ij`."""

    def __init__(self, user: int, item: int, dim: int, out: int, fan_in: int) -> None:
        super().__init__()
        self.users, self.fields = user, user + item
        self.uu, _, self.ii = blocks(user, item, "all")
        self.user = weights(len(self.uu.left), dim, out, fan_in=fan_in)
        self.cross = weights(user, item * dim, out, fan_in=fan_in)
        self.item = weights(len(self.ii.left) * dim, out, fan_in=fan_in)

    def forward(self, pairs: BilinearPairs, gates: Gates | None = None) -> Terms:
        return self._plain(pairs) if gates is None else self._gated(pairs, gates.values, gates.basis)

    def _cross(self, own: Tensor, left: Tensor) -> Terms:
        return Terms(products=(Product(reshape(own, 0, 0, -1), left.transpose(2, 3), self.cross.transpose(0, 1)),))

    def _plain(self, pairs: BilinearPairs) -> Terms:
        return self._cross(pairs.right, pairs.left) + Terms(
            user=() if pairs.user is None else (Term(reshape(pairs.user, 0, 0, -1), self.user.flatten(0, 1)),),
            item=() if pairs.item is None else (Term(reshape(pairs.item, 0, 0, -1), self.item),),
        )

    def _gated(self, pairs: BilinearPairs, gates: Tensor, basis: Basis | None) -> Terms:
        right = reshape(pairs.right * gates[:, :, self.users :].unsqueeze(3), 0, 0, 1, -1)
        if basis is None:
            cross = to_bfloat16(pairs.left) * to_bfloat16(right) * to_bfloat16(gates[:, :, : self.users].unsqueeze(3))
            terms = Terms(item=(Term(reshape(cross, 0, 0, -1), self.cross.flatten(0, 1)),))
        else:  # The user side folds into the weights here too, once for each value of its gates' low-rank basis.
            terms = self._cross(right * basis.values.unsqueeze(3), pairs.left * basis.mix[:, :, None])
        if pairs.user is not None:
            terms += Terms(products=(Product(self._pair_gates(gates, self.uu), pairs.user, self.user),))
        if pairs.item is not None:
            gated = pairs.item * self._pair_gates(gates, self.ii).unsqueeze(3)
            terms += Terms(item=(Term(reshape(gated, 0, 0, -1), self.item),))
        return terms

    def _pair_gates(self, gates: Tensor, block: BilinearBlock) -> Tensor:
        """Return `a_i a_j`. A product with 0 and 1 picks the columns, as onnxruntime gathers single floats slowly."""
        pick = identity(self.fields, gates)
        return (gates @ pick[:, block.left.tolist()]) * (gates @ pick[:, block.right.tolist()])
