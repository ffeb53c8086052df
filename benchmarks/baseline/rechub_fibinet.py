"""Torch-RecHub's FiBiNet on rankd's embeddings and dense inputs, so that it gets the same features and schedule."""

import torch
from torch_rechub.basic.layers import MLP, BiLinearInteractionLayer, SENETLayer

from rankd_training.layers.pairs import tiled
from rankd_training.models.network import DeepOnlyConfig, OverFields


class FiBiNet(OverFields):
    Config = DeepOnlyConfig

    def __init__(self, sizes, config):
        super().__init__(sizes, config)
        fields, dense = self.users + self.items, sizes.user_dense + sizes.item_dense
        self.senet, self.bilinear = SENETLayer(fields), BiLinearInteractionLayer(self.dim, fields, "field_each")
        self.mlp = MLP(fields * (fields - 1) * self.dim + dense, dims=list(config.hidden), dropout=config.dropout)

    def interact(self, fields, user, item):
        x, dense = tiled(user, item).flatten(0, 1), tiled(fields.user_dense, fields.item_dense).flatten(0, 1)
        pairs = torch.cat([self.bilinear(x), self.bilinear(self.senet(x))], 1).flatten(1)
        return self.mlp(torch.cat([pairs, dense], 1)).view(item.shape[:2])
