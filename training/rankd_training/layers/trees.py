"""This module holds boosted trees as tensors, so that they export to ONNX like any other layer.

A categorical value reaches a tree in two steps. Its *key* comes from its FeatureID and ends its table row. The
commonest keys then each get a small *code*, which is the category that LightGBM splits on.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankd_training.layers.shapes import reshape

KEY_RANGE = (
    2**18
)  # Keys are less than this. A list's key is the sum of its values', and a float32 holds 64 of them exactly.
_CODES = 8192  # Code 0 stands for all the keys that are too rare to have their own.
_WORD_BITS = 16
_WORDS = _CODES // _WORD_BITS  # in a bit set of all codes


class Forest(nn.Module):
    """Finds the leaf that each candidate reaches in each tree.

    Nodes are numbered across all trees. A leaf is its own child, so every walk can take the same number of steps.
    """

    code: Tensor  # [keys]: the code of each key
    feature: Tensor  # [nodes]: the input column that each node tests
    threshold: Tensor  # [nodes]: for a numeric split, the largest value that goes left
    members: Tensor  # [nodes, words]: for a categorical split, a bit set of the codes that go left
    children_of: Tensor  # [2 · nodes]: each node's right child, and then its left one

    def __init__(self, trees: int, leaves: int, depth: int, categorical_features: int) -> None:
        super().__init__()
        self.trees = trees
        self.depth = depth
        self.categorical_features = categorical_features
        self.nodes_per_tree = 2 * leaves - 1
        nodes = trees * self.nodes_per_tree
        self.register_buffer("code", torch.zeros(KEY_RANGE, dtype=torch.int32))
        self.register_buffer("feature", torch.zeros(nodes, dtype=torch.int64))
        self.register_buffer("threshold", torch.zeros(nodes))
        self.register_buffer("members", torch.zeros(nodes, _WORDS, dtype=torch.int16))
        self.register_buffer("children_of", torch.arange(nodes).repeat_interleave(2))

    def codes(self, keys: Tensor) -> Tensor:
        return self.code[keys.long() % KEY_RANGE].long()

    def learn_codes(self, keys: Tensor) -> None:
        """Give the commonest of these keys the codes from 1 up, and all others the code 0."""
        counts = torch.bincount(keys.long().flatten() % KEY_RANGE, minlength=KEY_RANGE)
        common = counts.argsort(descending=True, stable=True)[: min(_CODES - 1, int(counts.count_nonzero()))]
        self.code.zero_()
        self.code[common] = torch.arange(1, len(common) + 1, dtype=torch.int32)

    def load(self, trees: list[dict[str, Any]]) -> Tensor:
        """Take over the trees of LightGBM's dump. Return each node's leaf value [nodes], which is 0 for a split."""
        leaf_values = torch.zeros(len(self.feature))
        self.children_of.copy_(torch.arange(len(leaf_values)).repeat_interleave(2))
        for k, tree in enumerate(trees):
            root = k * self.nodes_per_tree
            nodes = [tree["tree_structure"]]  # The list grows as it is read, which numbers the nodes breadth first.
            for number, node in enumerate(nodes, root):
                if "leaf_value" in node:
                    leaf_values[number] = node["leaf_value"]
                    continue
                self.feature[number] = node["split_feature"]
                self.children_of[2 * number : 2 * number + 2] = torch.arange(2) + root + len(nodes)
                nodes += node["right_child"], node["left_child"]
                if node["decision_type"] == "==":
                    self.members[number] = _bit_set([int(code) for code in str(node["threshold"]).split("||")])
                else:
                    self.threshold[number] = _round_down_to_float32(node["threshold"])
        return leaf_values

    def forward(self, x: Tensor) -> Tensor:
        """Return the leaves' node numbers [B, N, trees], for features [B, N, ·]: the codes, and then the numbers."""
        node = torch.arange(self.trees) * self.nodes_per_tree + x[:, :, :1].long() * 0  # the roots, for each candidate
        words, powers = self.members.flatten(), 2 ** torch.arange(_WORD_BITS)
        for _ in range(self.depth):
            feature = _lookup(self.feature, node)
            value = x.gather(2, feature)
            code = value.long().clamp(0, _CODES - 1)
            # The code's bit is read by division. Adding 2^16 first makes a signed word positive and keeps its bits.
            word = _lookup(words, node * _WORDS + code.div(_WORD_BITS, rounding_mode="trunc")).long() + 2**_WORD_BITS
            is_member = word.div(_lookup(powers, code.fmod(_WORD_BITS)), rounding_mode="trunc").fmod(2)
            is_categorical = feature < self.categorical_features
            goes_left = torch.where(is_categorical, is_member, (value <= _lookup(self.threshold, node)).long())
            node = _lookup(self.children_of, 2 * node + goes_left)
        return node


def _bit_set(codes: list[int]) -> Tensor:
    """Return the words [words] in which just these codes' bits are set."""
    return torch.from_numpy(np.packbits(np.isin(np.arange(_CODES), codes), bitorder="little").view("<i2"))


def _round_down_to_float32(threshold: float) -> float:
    """Return the largest float32 that is at most LightGBM's threshold, so that both send the same values left."""
    nearest = np.float32(np.clip(threshold, -1e38, 1e38))
    return float(np.nextafter(nearest, -np.inf) if float(nearest) > threshold else nearest)


def _lookup(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, in a form that exports as GatherElements, onnxruntime's operator for single values."""
    return values.gather(0, reshape(index, -1)).view_as(index)
