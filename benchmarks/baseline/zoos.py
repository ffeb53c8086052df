"""python zoos.py FOLDER ZOO MODEL EPOCHS: a model zoo on the reference workload, from its files to a fitted model.

The zoos get their best settings: polars reads and encodes, and batches are sliced from whole tensors, since their own
loaders fetch row by row. FuxiCTR ships layers and no models, so these two are put together as its model zoo does.
"""

import importlib.util
import json
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import polars as pl
import torch
import torch._dynamo  # an optimiser imports it, and no import is timed
from sklearn.metrics import roc_auc_score
from torch import nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DIN, FiBiNet

USER = [f"u{k}" for k in range(12)]
ITEM = ["item_id", "cat", *(f"a{k}" for k in range(6))]
DIM, HISTORY, BATCH = 16, 50, 2048


def read(folder, with_history):
    """Columns of numbers from 1, in time order, and how many each has."""
    items = pl.read_parquet(folder / "items.parquet")
    users = pl.read_parquet(folder / "users.parquet")
    rows = pl.read_parquet(folder / "events").join(users, "user_id").join(items, "item_id").sort("timestamp")
    values = {name: (items if name in ITEM else rows)[name].unique(maintain_order=True) for name in USER + ITEM}

    def numbered(frame, name):
        return torch.from_numpy(frame[name].cast(pl.Enum(values[name])).to_physical().to_numpy().astype(np.int64) + 1)

    inputs = {name: numbered(rows, name) for name in values}
    if with_history:
        kept = "user_id", "item_id", "timestamp"
        clicks = pl.concat([pl.read_parquet(folder / "past.parquet"), rows.filter("clicked").select(kept)])
        clicks = clicks.join(items, "item_id").sort("user_id", "timestamp").with_row_index("last")
        found = rows.select(kept).join_asof(
            clicks, on="timestamp", by="user_id", allow_exact_matches=False, check_sortedness=False
        )
        places = torch.from_numpy(found["last"].to_numpy().astype(np.int64))[:, None] - torch.arange(HISTORY)
        inputs |= {f"hist_{name}": numbered(clicks, name)[places] for name in ITEM[:2]}  # every user has enough
    labels = torch.from_numpy(rows["clicked"].to_numpy().astype(np.float32))
    return inputs, labels, {name: len(found) + 1 for name, found in values.items()}


def torch_rechub(model, sizes):
    def sparse(names):
        return [SparseFeature(name, sizes[name], DIM) for name in names]

    if model == "fibinet":
        return FiBiNet(sparse(USER + ITEM), {"dims": [400] * 3, "dropout": 0.3}, 8, "field_each")
    history = [SequenceFeature(f"hist_{name}", sizes[name], DIM, "concat", name) for name in ITEM[:2]]
    return DIN(sparse(USER + ITEM[2:]), history, sparse(ITEM[:2]), {"dims": [200, 80], "dropout": 0.1}, {"dims": [36]})


def fuxictr_layer(path, name):
    """Without the packages' own __init__, which import its whole data pipeline."""
    parts = f"fuxictr.pytorch.layers.{path}".split(".")
    for package in (".".join(parts[:k]) for k in range(1, len(parts))):
        if package not in sys.modules:
            module = ModuleType(package)
            module.__path__ = importlib.util.find_spec(package).submodule_search_locations
            sys.modules[package] = module
    layers = sys.modules["fuxictr.pytorch.layers"]
    layers.Dice = importlib.import_module("fuxictr.pytorch.layers.activations").Dice
    sys.modules["fuxictr.pytorch"].layers = layers
    return getattr(importlib.import_module(".".join(parts)), name)


class FuxiCTR(nn.Module):
    def __init__(self, model, sizes):
        super().__init__()
        mlp, fields, self.din = fuxictr_layer("blocks.mlp_block", "MLP_Block"), len(sizes), model == "din"
        self.tables, self.linear = (
            nn.ModuleDict({name: nn.Embedding(size, width) for name, size in sizes.items()}) for width in (DIM, 1)
        )
        for table in (*self.tables.values(), *self.linear.values()):
            nn.init.normal_(table.weight, std=1e-4)
        if self.din:
            dice = fuxictr_layer("activations", "Dice")
            self.attention = fuxictr_layer("attentions.target_attention", "DIN_Attention")(2 * DIM, [36], "Dice")
            self.mlp = mlp((fields + 2) * DIM, [200, 80], [dice(200), dice(80)], 1, dropout_rates=0.1)
        else:
            bilinear = fuxictr_layer("interactions.bilinear_interaction", "BilinearInteractionV2")
            self.senet = fuxictr_layer("attentions.squeeze_excitation", "SqueezeExcitation")(fields, 8)
            self.plain, self.gated = (bilinear(fields, DIM, "field_each") for _ in range(2))
            self.mlp = mlp(fields * (fields - 1) * DIM, [400] * 3, "ReLU", 1, dropout_rates=0.3, batch_norm=True)

    def forward(self, x):
        fields = torch.stack([table(x[name]) for name, table in self.tables.items()], 1)
        if self.din:
            keys = torch.cat([self.tables[name](x[f"hist_{name}"]) for name in ITEM[:2]], 2)
            pooled = self.attention(fields[:, len(USER) : len(USER) + 2].flatten(1), keys, x["hist_item_id"] > 0)
            return self.mlp(torch.cat([fields.flatten(1), pooled], 1)).sigmoid().squeeze(1)
        pairs = torch.cat([self.plain(fields), self.gated(self.senet(fields))], 1).flatten(1)
        return (self.mlp(pairs) + sum(table(x[name]) for name, table in self.linear.items())).sigmoid().squeeze(1)


def fit(folder, zoo, name, epochs):
    start = time.perf_counter()
    inputs, labels, sizes = read(folder, name == "din")
    model = {"Torch-RecHub": torch_rechub, "FuxiCTR": FuxiCTR}[zoo](name, sizes)
    train, validation, test = torch.arange(len(labels)).tensor_split([len(labels) * k // 10 for k in (8, 9)])
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def scores(rows):
        return model({name: column[rows] for name, column in inputs.items()})

    @torch.no_grad()
    def auc(rows):
        model.eval()
        return roc_auc_score(labels[rows], torch.cat([scores(part) for part in rows.split(BATCH)]))

    for _ in range(epochs):
        model.train()
        for rows in train[torch.randperm(len(train))].split(BATCH):
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy(scores(rows), labels[rows]).backward()
            optimiser.step()
        auc(validation)
    return {"rows/s": len(train) * epochs / (time.perf_counter() - start), "auc": auc(test)}


if __name__ == "__main__":
    from rankd.memory import keep_freed_memory

    keep_freed_memory()  # as rankd does for itself
    torch.manual_seed(0)
    print(json.dumps(fit(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))))
