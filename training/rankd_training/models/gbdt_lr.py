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
    grown_on: Tensor  # rows

    class Config(LR.Config):
        trees: PositiveInt = 100
        """The number of boosted trees that LightGBM grows."""
        leaves: Annotated[int, Field(ge=2, le=1024)] = 63
        """The most leaves that a tree may have."""
        depth: PositiveInt = 10
        """The most splits between a tree's root and a leaf."""

        def keyed(self) -> bool:
            return True

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.config, self.forest = config, Forest(config.trees, config.leaves, config.depth, sizes.user + sizes.item)
        self.leaf = nn.Parameter(torch.zeros(len(self.forest.feature)))
        self.register_buffer("grown_on", torch.zeros(()))

    def forward(self, fields: Fields) -> Tensor:
        logits: Tensor = self.linear(fields) + total(self.leaf[self.forest(self._coded(*_features(fields)))])
        return logits

    def _coded(self, keys: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([self.forest.codes(keys).to(numbers.dtype), numbers], -1)

    def prepare(self, rows: int, batches: Iterable[tuple[Fields, Tensor, Tensor]], regression: bool) -> None:
        """Grow the trees, unless they have seen half as many rows. The leaves' weights start as the trees' own."""
        if rows < 2 * self.grown_on:
            return
        real = ([x[weights > 0] for x in (*_features(fields), labels, weights)] for fields, labels, weights in batches)
        keys, numbers, labels, weights = map(torch.cat, zip(*real, strict=True))
        self.forest.learn_codes(keys)
        x, categories, config = self._coded(keys, numbers).numpy(), list(range(keys.shape[1])), self.config
        data = LightGbmDataset(data=x, label=labels.numpy(), weight=weights.numpy(), categorical_feature=categories)
        settings = {
            "objective": "l2" if regression else "binary",
            "num_leaves": config.leaves,
            "max_depth": config.depth,
            "seed": config.seed % 2**31,
        }
        self.leaf.copy_(self.forest.load(boosted_trees(settings, config.trees, data)))
        self.grown_on.fill_(rows)


def _features(fields: Fields) -> tuple[Tensor, Tensor]:
    """Each field's key, and the dense inputs."""
    keys = tiled(fields.user_extra[:, :, :, -1], fields.item_extra[:, :, :, -1])
    return keys.detach(), tiled(fields.user_dense, fields.item_dense)
