"""The embedding table in training. A step touches only its batch's rows, however large the vocabulary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.features.encoder import Inputs
from rankd.features.vocabulary import Vocabulary
from rankd_training.layers.trees import KEYS

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_SPREAD = 0.01
_NAMES = "weights", "counts", "moments", "steps", "seen", "widths"
_WAITING = np.dtype([("id", np.uint64), ("count", np.float64), ("seen", np.int64)])


class EmbeddingTable:
    """Rows in the vocabulary's order, each with its frequency, its Adam state and the period when it was last seen."""

    def __init__(self, first_row: int, depths: Sequence[int]) -> None:
        """`depths` are the columns' places within an embedding, or -1 for those that even the narrowest row has."""
        self.depths, width = torch.tensor(depths), len(depths)
        self.vocabulary = Vocabulary(np.zeros(0, np.uint64), first_row)
        shapes = (width,), (1,), (2, width), (1,), (), (1,)
        self._set(self.vocabulary.ids, [torch.zeros(0, *shape) for shape in shapes])
        self._waiting = np.zeros(0, _WAITING)  # ids that are still too rare for a row

    def _rows(self) -> list[Tensor]:
        return [self.weights, self.counts, self._moments, self._steps, self._seen, self.widths]

    def _set(self, ids: NDArray[np.uint64], rows: list[Tensor]) -> None:
        self.vocabulary = Vocabulary(ids, self.vocabulary.first_row)
        self.weights, self.counts, self._moments, self._steps, self._seen, self.widths = rows
        self._local = np.arange(self.vocabulary.first_row + len(ids), dtype=np.int32)

    def state(self) -> dict[str, NDArray[Any]]:
        rows = {name: tensor.numpy() for name, tensor in zip(_NAMES, self._rows(), strict=True)}
        return rows | {"ids": self.vocabulary.ids, "waiting": self._waiting}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self._set(state["ids"], [torch.tensor(state[name]) for name in _NAMES])
        self._waiting = state["waiting"]

    def admit(self, ids: NDArray[np.uint64], counts: NDArray[np.float64], min_count: int, period: int = 0) -> None:
        """Add the counts of sorted ids, and give a clean row to each new one that has become frequent enough."""
        earlier = Vocabulary(self._waiting["id"], 0).rows(ids, -1)
        counts = counts + np.append(self._waiting["count"], 0)[earlier]
        old = self.vocabulary.ids
        merged = np.union1d(old, ids[counts >= min_count])
        grown, places = (
            [tensor.new_zeros(len(merged), *tensor.shape[1:]) for tensor in self._rows()],
            merged.searchsorted(old),
        )
        grown[0].normal_(0, _SPREAD)
        grown[-1].fill_(len(self.depths))
        for new, tensor in zip(grown, self._rows(), strict=True):
            new[places] = tensor
        self._set(merged, grown)
        rows = Vocabulary(merged, 0).rows(ids, -1)
        self.counts[rows[rows >= 0], 0] += torch.from_numpy(counts[rows >= 0]).float()
        self._seen[rows[rows >= 0]] = period
        rare = np.zeros(np.count_nonzero(rows < 0), _WAITING)
        rare["id"], rare["count"], rare["seen"] = ids[rows < 0], counts[rows < 0], period
        waiting = np.concatenate([np.delete(self._waiting, earlier[earlier >= 0]), rare])
        self._waiting = waiting[np.argsort(waiting["id"])]

    def narrow(self, widths: NDArray[np.int32] | None) -> None:
        """Give each row's embeddings this many entries, or all. The others are zero and stay so."""
        self.widths[:, 0] = len(self.depths) if widths is None else torch.from_numpy(widths)
        if widths is not None:
            self.weights *= self.depths < self.widths

    def evict(self, period: int) -> int:
        """Remove the ids that were last seen in this period or before, and count them."""
        self._waiting = self._waiting[self._waiting["seen"] > period]
        if stale := int((~(keep := self._seen > period)).sum()):
            self._set(self.vocabulary.ids[keep.numpy()], [tensor[keep] for tensor in self._rows()])
        return stale

    def forget(self, ids: NDArray[np.uint64]) -> None:
        self.restore(without_ids(self.state(), ids))

    def with_keys(self, rows: Tensor, index: Tensor | slice) -> Tensor:
        """These rows, each followed by a key from its id, which stays when the vocabulary changes."""
        ids = self.vocabulary.ids[index if isinstance(index, slice) else index.numpy()]
        return torch.cat([rows, torch.from_numpy((ids % np.uint64(KEYS)).astype(np.float32)).unsqueeze(1)], 1)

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

    def step(self, index: Tensor, gradient: Tensor, rate: float, l2: float, columns: slice = slice(None)) -> None:
        """Adam, where each row counts its own steps.

        With mini-batch-aware L2 (Zhou et al. 2018): `λ·w_j / n_j`, once for each distinct id of a batch.
        """
        weights, counts, moments, steps, widths = (
            take(tensor, index) for tensor in (self.weights, self.counts, self._moments, self._steps, self.widths)
        )
        gradient = gradient.addcmul(weights, l2 / counts)[:, columns]
        mean, square, steps = moments[:, 0, columns], moments[:, 1, columns], steps + 1
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.lerp_(gradient.square(), 1 - _BETAS[1])
        spread = (square / (1 - _BETAS[1] ** steps)).sqrt_().add_(_EPSILON)
        size = rate / (1 - _BETAS[0] ** steps)
        if (widths <= self.depths.max()).any():
            size = size * (self.depths[columns] < widths)
        weights[:, columns].addcdiv_(mean * size, spread, value=-1)
        for tensor, rows in ((self.weights, weights), (self._moments, moments), (self._steps, steps)):
            _put(tensor, index, rows)


def without_ids(state: dict[str, NDArray[Any]], ids: NDArray[np.uint64]) -> dict[str, NDArray[Any]]:
    """A table's state without these ids' rows and counts."""
    kept, waiting = ~np.isin(state["ids"], ids), state["waiting"]
    return {name: state[name][kept] for name in ("ids", *_NAMES)} | {"waiting": waiting[~np.isin(waiting["id"], ids)]}


def take(table: Tensor, index: Tensor) -> Tensor:
    """numpy fetches scattered rows several times as fast as torch."""
    return torch.from_numpy(table.numpy().take(index.numpy(), 0))


def _put(table: Tensor, index: Tensor, rows: Tensor) -> None:
    whole = f"V{table.stride(0) * table.element_size()}"  # a row as one value
    table.numpy().reshape(-1).view(whole).put(index.numpy(), rows.numpy().reshape(-1).view(whole))
