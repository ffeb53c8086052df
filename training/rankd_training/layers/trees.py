"""Boosted trees as tensors, so that they export like any layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankd_training.layers.shapes import reshape

KEYS = 2**18  # a float32 holds the sum of 64 such keys exactly
CODES = 8192  # the commonest values have one each; 0 is that of all others
_BITS = 16  # in a word


class Forest(nn.Module):
    """Finds each tree's leaf. Nodes are numbered across all trees, and a leaf is its own child."""

    code: Tensor  # of each key
    feature: Tensor
    threshold: Tensor
    members: Tensor  # [nodes, words]: the codes that go left
    children_of: Tensor  # right and left, in turn

    def __init__(self, trees: int, leaves: int, depth: int, categories: int) -> None:
        super().__init__()
        self.depth, self.categories, self.size, self.trees = depth, categories, 2 * leaves - 1, trees
        nodes = trees * self.size
        self.register_buffer("code", torch.zeros(KEYS, dtype=torch.int32))
        self.register_buffer("feature", torch.zeros(nodes, dtype=torch.int64))
        self.register_buffer("threshold", torch.zeros(nodes))
        self.register_buffer("members", torch.zeros(nodes, CODES // _BITS, dtype=torch.int16))
        self.register_buffer("children_of", torch.arange(nodes).repeat_interleave(2))

    def codes(self, keys: Tensor) -> Tensor:
        return self.code[keys.long() % KEYS].long()

    def learn_codes(self, keys: Tensor) -> None:
        counts = torch.bincount(keys.long().flatten() % KEYS, minlength=KEYS)
        common = counts.argsort(descending=True, stable=True)[: min(CODES - 1, int(counts.count_nonzero()))]
        self.code.zero_()[common] = torch.arange(1, len(common) + 1, dtype=torch.int32)

    def load(self, trees: list[dict[str, Any]]) -> Tensor:
        """From LightGBM's dump. Returns the value of each node that is a leaf."""
        values, bits = torch.zeros(len(self.feature)), np.zeros(CODES, bool)
        self.children_of.copy_(torch.arange(len(values)).repeat_interleave(2))
        for k, tree in enumerate(trees):
            nodes = [tree["tree_structure"]]
            for number, node in enumerate(nodes, k * self.size):
                if "leaf_value" in node:
                    values[number] = node["leaf_value"]
                    continue
                self.feature[number] = node["split_feature"]
                self.children_of[2 * number : 2 * number + 2] = torch.arange(2) + k * self.size + len(nodes)
                nodes += node["right_child"], node["left_child"]
                if node["decision_type"] == "==":
                    bits[:] = np.isin(np.arange(CODES), list(map(int, str(node["threshold"]).split("||"))))
                    self.members[number] = torch.from_numpy(np.packbits(bits, bitorder="little").view("<i2"))
                else:  # the largest float32 that goes left
                    near = np.float32(np.clip(node["threshold"], -1e38, 1e38))
                    self.threshold[number] = float(
                        np.nextafter(near, -np.inf) if float(near) > node["threshold"] else near
                    )
        return values

    def forward(self, x: Tensor) -> Tensor:
        """Leaves [B, N, trees], from the codes and then the numbers [B, N, ·]."""
        node = torch.arange(self.trees) * self.size + x[:, :, :1].long() * 0
        words, powers = self.members.flatten(), 2 ** torch.arange(_BITS)
        for _ in range(self.depth):
            feature = _at(self.feature, node)
            value = x.gather(2, feature)
            code = value.long().clamp(0, CODES - 1)
            word = _at(words, node * (CODES // _BITS) + code.div(_BITS, rounding_mode="trunc")).long() + 2**_BITS
            member = word.div(_at(powers, code.fmod(_BITS)), rounding_mode="trunc").fmod(2)
            left = torch.where(feature < self.categories, member, (value <= _at(self.threshold, node)).long())
            node = _at(self.children_of, 2 * node + left)
        return node


def _at(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, as the operator that onnxruntime has for single values."""
    return values.gather(0, reshape(index, -1)).view_as(index)
