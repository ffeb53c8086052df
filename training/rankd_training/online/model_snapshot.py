"""A frozen copy of a model in training, which can score samples without being exported as a bundle."""

from copy import deepcopy

import numpy as np
import torch
from numpy.typing import NDArray

from rankd.features.encoder import Inputs
from rankd_training.fit.stage import tensors
from rankd_training.fit.trainer import Trainer
from rankd_training.io.columns import Index
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import Samples


class ModelSnapshot:
    """A copy of the trainer's served network and embeddings.

    It computes in float64, so that not even a score's rounding depends on the other rows of its batch.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._schema = trainer.schema
        self._vocabulary = trainer.table.vocabulary
        self._scorer = deepcopy(trainer.scorer).double().eval()
        self._table = trainer.whole_table().double()

    def heads(self, samples: Samples, groups: Index) -> NDArray[np.float32]:
        """Return each head's prediction for the groups' rows, as [rows, H]."""
        return Batches(samples, self._schema, self._vocabulary).heads(groups, self._score, 256)

    @torch.no_grad()
    def _score(self, inputs: Inputs) -> NDArray[np.float32]:
        wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors(inputs).items()}
        return np.asarray(self._scorer(self._table, wide).numpy(), np.float32)
