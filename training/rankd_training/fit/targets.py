"""What one pass over some rows learns from: which of them it keeps, and each head's labels and weights."""

import math
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd_training.fit.stage import POSITIONS, BatchTargets, Stage
from rankd_training.io.columns import Index
from rankd_training.samples.batches import Batch
from rankd_training.samples.dataset import Samples


def own_rows(samples: Samples, rows: Index, head: int) -> NDArray[np.bool_]:
    """Which rows tell of the head's own logit: they have its label, and the click that it may depend on."""
    return np.asarray(
        ~np.isnan(samples.targets[rows, head]) & (samples.labels[rows] >= samples.heads[head].after_click)
    )


def slots(samples: Samples, rows: Index) -> Tensor | None:
    if (positions := samples.positions) is None:
        return None
    return torch.from_numpy(np.nan_to_num(positions[rows].clip(0, POSITIONS - 1), nan=POSITIONS)).long()


class EpochTargets:
    """Rows without a click are kept at the rate `keep`.

    That multiplies a click's odds by 1 / keep. The loss adds this to the logit, so the network itself learns the true
    one. A head that is neither the click nor built on it gives the kept rows the weight of the dropped ones.
    """

    def __init__(
        self, samples: Samples, groups: Index, keep: float, random: np.random.Generator, only: Collection[str] = ()
    ) -> None:
        self._samples, self._rows, heads = samples, samples.rows_of(groups), samples.heads
        self.rows, self.keep = len(self._rows), None
        if keep < 1:
            self.keep = (samples.labels[self._rows] > 0) | (random.random(self.rows) < keep)
        self.share = 1.0 if self.keep is None else float(self.keep.mean())
        self._shift = 0.0 if heads[0].regression else -math.log(keep)
        unit = samples.weights[self._rows].mean() or 1
        clicked = np.array([head.weight * (head.name in only or not only) / unit for head in heads])
        factors = [
            (0 if head.regression else 1) if head.after_click else 1 / keep if k or head.regression else 1
            for k, head in enumerate(heads)
        ]
        self._weights = np.array([np.multiply(clicked, factors), clicked], np.float32)  # without a click, and with one

    def introduce(self, stage: Stage) -> None:
        for k in np.flatnonzero(stage.units.numpy() == 0).tolist():
            stage.init_head(k, self._samples.targets[self._rows[own_rows(self._samples, self._rows, k)], k])

    def targets(self, batch: Batch) -> BatchTargets:
        samples, rows, mask = self._samples, batch.rows, batch.mask.astype(np.float32)
        labels = samples.targets[rows]
        weights = (samples.weights[rows] * mask)[:, :, None] * self._weights[samples.labels[rows].astype(np.intp)]
        known, weighted, real = map(torch.from_numpy, (np.nan_to_num(labels), weights * ~np.isnan(labels), mask))
        return BatchTargets(known, weighted, real, slots(samples, rows), self._shift)
