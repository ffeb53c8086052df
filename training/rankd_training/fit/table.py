"""The embedding table in training. A step touches only its batch's rows, however large the vocabulary."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.features.encoder import Inputs
from rankd.features.vocabulary import Vocabulary

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_SPREAD = 0.01


class EmbeddingTable:
    """Rows in the vocabulary's order, each with its frequency and its Adam state."""

    def __init__(self, first_row: int, width: int) -> None:
        self.vocabulary = Vocabulary(np.zeros(0, np.uint64), first_row)
        self.weights, self.counts = torch.zeros(0, width), torch.zeros(0, 1)
        self._moments, self._steps = torch.zeros(0, 2, width), torch.zeros(0, 1)
        self._local = np.arange(first_row, dtype=np.int32)

    def _state(self) -> list[Tensor]:
        return [self.weights, self.counts, self._moments, self._steps]

    def admit(self, ids: NDArray[np.uint64], counts: NDArray[np.float64], min_count: int) -> None:
        """Add the counts of sorted ids, and give a row to each new one that is frequent enough."""
        old, first_row = self.vocabulary.ids, self.vocabulary.first_row
        merged = np.union1d(old, ids[counts >= min_count])
        grown = [tensor.new_zeros(len(merged), *tensor.shape[1:]) for tensor in self._state()]
        grown[0].normal_(0, _SPREAD)
        for new, tensor in zip(grown, self._state(), strict=True):
            new[merged.searchsorted(old)] = tensor
        self.weights, self.counts, self._moments, self._steps = grown
        self.vocabulary = Vocabulary(merged, first_row)
        rows = Vocabulary(merged, 0).rows(ids, -1)
        self.counts[rows[rows >= 0], 0] += torch.from_numpy(counts[rows >= 0]).float()
        self._local = np.arange(first_row + len(merged), dtype=np.int32)

    def localise(self, inputs: Inputs) -> tuple[Inputs, Tensor]:
        """The inputs with their rows renumbered for a table of just those in use, and which those are."""
        first_row = self.vocabulary.first_row
        rows = {name: array for name, array in inputs.items() if array.dtype == np.int32}
        used = np.concatenate([array[array >= first_row] for array in rows.values()])
        turn = np.arange(len(used), dtype=np.int32)
        self._local[used] = turn
        distinct = used[self._local[used] == turn]  # one occurrence of each row has won; no sort is needed
        self._local[distinct] = turn[: len(distinct)] + first_row
        renumbered = {name: self._local[array] for name, array in rows.items()}
        return inputs | renumbered, torch.from_numpy(distinct - first_row).long()

    def penalty_gradient(self, index: Tensor, l2: float) -> Tensor:
        """Mini-batch-aware L2 (Zhou et al. 2018): `λ·w_j / n_j`, once for each distinct id of a batch."""
        return l2 * self.weights[index] / self.counts[index]

    def step(self, index: Tensor, gradient: Tensor, learning_rate: float) -> None:
        """Adam, where each row counts its own steps."""
        moments, steps = self._moments[index], self._steps[index] + 1
        mean, square = moments[:, 0].lerp_(gradient, 1 - _BETAS[0]), moments[:, 1].lerp_(gradient**2, 1 - _BETAS[1])
        update = (mean / (1 - _BETAS[0] ** steps)) / ((square / (1 - _BETAS[1] ** steps)).sqrt() + _EPSILON)
        self._moments[index], self._steps[index] = moments, steps
        self.weights[index] -= learning_rate * update
