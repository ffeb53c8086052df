"""The embedding table in training, with sparse Adam. A step touches only the rows that its batch uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.features.encoder import Inputs
from rankd.features.vocabulary import Vocabulary
from rankd_training.layers.trees import KEY_RANGE

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_INITIAL_STD = 0.01
_ROW_TENSORS = "weights", "counts", "moments", "steps", "seen", "widths"  # their names in a checkpoint
_WAITING = np.dtype([("id", np.uint64), ("count", np.float64), ("seen", np.int64)])


class EmbeddingTable:
    """A table that grows and shrinks with the vocabulary, and keeps its rows in the vocabulary's order.

    Each row has its weights, its id's frequency, its Adam state, the period in which it was last seen, and its width.
    """

    def __init__(self, first_row: int, depths: Sequence[int]) -> None:
        """`first_row` is the number of reserved rows, which the network holds itself.

        `depths` gives each column's index within its embedding, or -1 for a column that even the narrowest row has.
        """
        self.depths = torch.tensor(depths)
        self.vocabulary = Vocabulary(np.zeros(0, np.uint64), first_row)
        width = len(depths)
        shapes = (width,), (1,), (2, width), (1,), (), (1,)
        self._set_rows(self.vocabulary.ids, [torch.zeros(0, *shape) for shape in shapes])
        self._waiting = np.zeros(0, _WAITING)  # the ids that are still too rare for a row

    def _row_tensors(self) -> list[Tensor]:
        return [self.weights, self.counts, self._moments, self._steps, self._seen, self.widths]

    def _set_rows(self, ids: NDArray[np.uint64], row_tensors: list[Tensor]) -> None:
        self.vocabulary = Vocabulary(ids, self.vocabulary.first_row)
        self.weights, self.counts, self._moments, self._steps, self._seen, self.widths = row_tensors
        self._local_rows = np.arange(self.vocabulary.first_row + len(ids), dtype=np.int32)  # `localise` writes here

    def state(self) -> dict[str, NDArray[Any]]:
        """Return the table as named arrays, which share its memory."""
        arrays = {name: tensor.numpy() for name, tensor in zip(_ROW_TENSORS, self._row_tensors(), strict=True)}
        return arrays | {"ids": self.vocabulary.ids, "waiting": self._waiting}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        """Replace the table's contents with what `state` returned."""
        self._set_rows(state["ids"], [torch.tensor(state[name]) for name in _ROW_TENSORS])
        self._waiting = state["waiting"]

    def admit(self, ids: NDArray[np.uint64], counts: NDArray[np.float64], min_count: int, period: int = 0) -> None:
        """Add the counts of these sorted ids, and give a fresh row to each new id that has reached `min_count`."""
        waiting_index = Vocabulary(self._waiting["id"], 0).rows(ids, -1)
        counts = counts + np.append(self._waiting["count"], 0)[waiting_index]
        self._grow(np.union1d(self.vocabulary.ids, ids[counts >= min_count]))

        rows = Vocabulary(self.vocabulary.ids, 0).rows(ids, -1)
        has_row = rows >= 0
        self.counts[rows[has_row], 0] += torch.from_numpy(counts[has_row]).float()
        self._seen[rows[has_row]] = period

        rare = np.zeros(np.count_nonzero(~has_row), _WAITING)
        rare["id"], rare["count"], rare["seen"] = ids[~has_row], counts[~has_row], period
        waiting = np.concatenate([np.delete(self._waiting, waiting_index[waiting_index >= 0]), rare])
        self._waiting = waiting[np.argsort(waiting["id"])]

    def _grow(self, ids: NDArray[np.uint64]) -> None:
        """Make `ids`, which include the present ones, the vocabulary. New rows get random weights at full width."""
        grown = [tensor.new_zeros(len(ids), *tensor.shape[1:]) for tensor in self._row_tensors()]
        weights, *_, widths = grown
        weights.normal_(0, _INITIAL_STD)
        widths.fill_(len(self.depths))
        old_rows = ids.searchsorted(self.vocabulary.ids)
        for new, old in zip(grown, self._row_tensors(), strict=True):
            new[old_rows] = old
        self._set_rows(ids, grown)

    def set_widths(self, widths: NDArray[np.int32] | None) -> None:
        """Give each row's embeddings this many entries, or all with None. The other entries become zero and stay so."""
        self.widths[:, 0] = len(self.depths) if widths is None else torch.from_numpy(widths)
        if widths is not None:
            self.weights *= self.depths < self.widths

    def evict(self, period: int) -> int:
        """Remove the ids that were last seen in this period or before, and return how many rows that freed."""
        self._waiting = self._waiting[self._waiting["seen"] > period]
        keep = self._seen > period
        stale = int((~keep).sum())
        if stale:
            self._set_rows(self.vocabulary.ids[keep.numpy()], [tensor[keep] for tensor in self._row_tensors()])
        return stale

    def forget(self, ids: NDArray[np.uint64]) -> None:
        """Remove these ids, with their rows and counts."""
        self.restore(without_ids(self.state(), ids))

    def with_keys(self, rows: Tensor, index: Tensor | slice) -> Tensor:
        """Append to each row a key made from its id. Unlike a row number, it survives a change of the vocabulary."""
        ids = self.vocabulary.ids[index if isinstance(index, slice) else index.numpy()]
        return torch.cat([rows, torch.from_numpy((ids % np.uint64(KEY_RANGE)).astype(np.float32)).unsqueeze(1)], 1)

    def localise(self, inputs: Inputs) -> tuple[Inputs, Tensor]:
        """Renumber the inputs' rows for a small table of just the rows that they use, and return that table's index."""
        first_row = self.vocabulary.first_row
        row_inputs = {name: array for name, array in inputs.items() if array.dtype == np.int32}
        used = np.concatenate([array[array >= first_row] for array in row_inputs.values()])
        # This is np.unique without its sort: of the occurrences that write to one row's slot, exactly one wins.
        occurrence = np.arange(len(used), dtype=np.int32)
        self._local_rows[used] = occurrence
        distinct = used[self._local_rows[used] == occurrence]
        self._local_rows[distinct] = occurrence[: len(distinct)] + first_row
        renumbered = {name: self._local_rows[array] for name, array in row_inputs.items()}
        return inputs | renumbered, torch.from_numpy(distinct - first_row).long()

    def step(self, index: Tensor, gradient: Tensor, rate: float, l2: float, columns: slice = slice(None)) -> None:
        """Take an Adam step on the rows in `index`. Each row counts its own steps.

        The L2 penalty is mini-batch-aware (Zhou et al. 2018): `λ·w_j / n_j`, once for each distinct id of a batch.
        """
        weights, counts, moments, steps, widths = (
            take_rows(tensor, index) for tensor in (self.weights, self.counts, self._moments, self._steps, self.widths)
        )
        gradient = gradient.addcmul(weights, l2 / counts)[:, columns]
        mean, square, steps = moments[:, 0, columns], moments[:, 1, columns], steps + 1
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.lerp_(gradient.square(), 1 - _BETAS[1])
        denominator = (square / (1 - _BETAS[1] ** steps)).sqrt_().add_(_EPSILON)
        step_size = rate / (1 - _BETAS[0] ** steps)
        if (widths <= self.depths.max()).any():
            step_size = step_size * (self.depths[columns] < widths)  # a narrow row's unused entries stay zero
        weights[:, columns].addcdiv_(mean * step_size, denominator, value=-1)
        for tensor, rows in ((self.weights, weights), (self._moments, moments), (self._steps, steps)):
            _put_rows(tensor, index, rows)


def without_ids(state: dict[str, NDArray[Any]], ids: NDArray[np.uint64]) -> dict[str, NDArray[Any]]:
    """Return a table's state without these ids' rows and counts."""
    kept, waiting = ~np.isin(state["ids"], ids), state["waiting"]
    arrays = {name: state[name][kept] for name in ("ids", *_ROW_TENSORS)}
    return arrays | {"waiting": waiting[~np.isin(waiting["id"], ids)]}


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]` through numpy, which fetches scattered rows several times as fast as torch."""
    return torch.from_numpy(table.numpy().take(index.numpy(), 0))


def _put_rows(table: Tensor, index: Tensor, rows: Tensor) -> None:
    """Do `table[index] = rows` through numpy, with each row viewed as one opaque value so that it is copied whole."""
    row_type = f"V{table.stride(0) * table.element_size()}"
    table.numpy().reshape(-1).view(row_type).put(index.numpy(), rows.numpy().reshape(-1).view(row_type))
