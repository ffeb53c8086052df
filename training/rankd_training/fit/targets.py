"""The targets of one training pass: which rows negative down-sampling keeps, and each head's labels and weights."""

import math
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.features.schema import Head
from rankd_training.fit.stage import POSITIONS, BatchTargets, Stage
from rankd_training.io.columns import Index
from rankd_training.samples.batches import Batch
from rankd_training.samples.dataset import Samples


def informs_head(samples: Samples, rows: Index, head: int) -> NDArray[np.bool_]:
    """Mark the rows that have the head's label and, for a head that is conditional on a click, the click too."""
    has_label = ~np.isnan(samples.targets[rows, head])
    return np.asarray(has_label & (samples.labels[rows] >= samples.heads[head].after_click))


def position_indices(samples: Samples, rows: Index) -> Tensor | None:
    """Return each row's index into `Stage.position_bias`, or None if the samples have no positions."""
    if (positions := samples.positions) is None:
        return None
    return torch.from_numpy(np.nan_to_num(positions[rows].clip(0, POSITIONS - 1), nan=POSITIONS)).long()


class EpochTargets:
    """The labels and weights of one pass, in which rows without a click are kept at the rate `keep_negatives`.

    That multiplies a click's odds by 1 / keep_negatives. The loss adds this to the logit, so the network itself learns
    the true odds. A head that is neither the click nor built on it gives the kept rows the weight of the dropped ones.
    """

    def __init__(
        self,
        samples: Samples,
        groups: Index,
        keep_negatives: float,
        random: np.random.Generator,
        only: Collection[str] = (),
    ) -> None:
        """If `only` names some heads, the others get no weight."""
        self._samples = samples
        self._rows = samples.rows_of(groups)
        self.row_count = len(self._rows)
        self.kept: NDArray[np.bool_] | None = None  # which rows are kept; None if all are
        if keep_negatives < 1:
            self.kept = (samples.labels[self._rows] > 0) | (random.random(self.row_count) < keep_negatives)
        self.kept_share = 1.0 if self.kept is None else float(self.kept.mean())

        heads = samples.heads
        self._downsampling_shift = 0.0 if heads[0].regression else -math.log(keep_negatives)
        mean_weight = samples.weights[self._rows].mean() or 1
        with_click = np.array([head.weight * (head.name in only or not only) / mean_weight for head in heads])
        factors = [_negative_weight(head, keep_negatives, is_main=k == 0) for k, head in enumerate(heads)]
        self._head_weights = np.array([np.multiply(with_click, factors), with_click], np.float32)  # [clicked, H]

    def init_heads(self, stage: Stage) -> None:
        """Initialise those of the stage's heads that have seen no labels yet."""
        for k in np.flatnonzero(stage.units.numpy() == 0).tolist():
            rows = self._rows[informs_head(self._samples, self._rows, k)]
            stage.init_head(k, self._samples.targets[rows, k])

    def for_batch(self, batch: Batch) -> BatchTargets:
        samples, rows, mask = self._samples, batch.rows, batch.mask.astype(np.float32)
        labels = samples.targets[rows]
        head_weights = self._head_weights[samples.labels[rows].astype(np.intp)]
        weights = (samples.weights[rows] * mask)[:, :, None] * head_weights
        return BatchTargets(
            labels=torch.from_numpy(np.nan_to_num(labels)),
            weights=torch.from_numpy(weights * ~np.isnan(labels)),
            mask=torch.from_numpy(mask),
            positions=position_indices(samples, rows),
            downsampling_shift=self._downsampling_shift,
        )


def _negative_weight(head: Head, keep_negatives: float, *, is_main: bool) -> float:
    """Return the factor on a head's loss for a row without a click."""
    if head.after_click:
        return 0 if head.regression else 1  # an amount exists only after a click
    if is_main and not head.regression:
        return 1  # the shift on its logit corrects for the down-sampling
    return 1 / keep_negatives
