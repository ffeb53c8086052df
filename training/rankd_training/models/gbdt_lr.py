"""GBDT + LR (He et al. 2014) is logistic regression over the values and the leaves of LightGBM's trees."""

from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rankd_training.boosting import LightGbmDataset, boosted_trees
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import tiled
from rankd_training.layers.shapes import total
from rankd_training.layers.trees import Forest
from rankd_training.models.lr import LR


class GbdtLR(LR):
    """The logit is `linear` plus a learned weight for the leaf that the row reaches in each tree."""

    grown_on: Tensor  # the number of rows that the trees were grown on

    class Config(LR.Config):
        trees: PositiveInt = 100
        """The number of boosted trees that LightGBM grows."""
        leaves: Annotated[int, Field(ge=2, le=1024)] = 63
        """The most leaves that a tree may have."""
        depth: PositiveInt = 10
        """The most splits between a tree's root and a leaf."""

        def needs_keys(self) -> bool:
            return True

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.config = config
        self.forest = Forest(config.trees, config.leaves, config.depth, sizes.user + sizes.item)
        self.leaf = nn.Parameter(torch.zeros(len(self.forest.feature)))
        self.register_buffer("grown_on", torch.zeros(()))

    def forward(self, fields: Fields) -> Tensor:
        linear: Tensor = self.linear(fields)
        leaves = self.forest(self._tree_features(*_keys_and_numbers(fields)))
        return linear + total(self.leaf[leaves])

    def _tree_features(self, keys: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([self.forest.codes(keys).to(numbers.dtype), numbers], -1)

    def prepare(self, rows: int, batches: Iterable[tuple[Fields, Tensor, Tensor]], regression: bool) -> None:
        """Grow the trees, unless the present ones were grown on more than half as many rows.

        The leaves' weights start as the values that LightGBM gave them.
        """
        if rows < 2 * self.grown_on:
            return
        keys, numbers, labels, weights = _training_rows(batches)
        self.forest.learn_codes(keys)
        data = LightGbmDataset(
            data=self._tree_features(keys, numbers).numpy(),
            label=labels.numpy(),
            weight=weights.numpy(),
            categorical_feature=list(range(keys.shape[1])),
        )
        settings = {
            "objective": "l2" if regression else "binary",
            "num_leaves": self.config.leaves,
            "max_depth": self.config.depth,
            "seed": self.config.seed % 2**31,
        }
        self.leaf.copy_(self.forest.load(boosted_trees(settings, self.config.trees, data)))
        self.grown_on.fill_(rows)


def _keys_and_numbers(fields: Fields) -> tuple[Tensor, Tensor]:
    """Return each field's key [B, N, F] and the dense inputs [B, N, ·]."""
    keys = tiled(fields.user_extra[:, :, :, -1], fields.item_extra[:, :, :, -1])
    return keys.detach(), tiled(fields.user_dense, fields.item_dense)


def _training_rows(batches: Iterable[tuple[Fields, Tensor, Tensor]]) -> list[Tensor]:
    """Return the keys, numbers, labels and weights of the batches' rows, without those of weight 0 such as padding."""
    parts = []
    for fields, labels, weights in batches:
        parts.append([column[weights > 0] for column in (*_keys_and_numbers(fields), labels, weights)])
    return [torch.cat(column) for column in zip(*parts, strict=True)]
