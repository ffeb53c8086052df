"""LightGBM on the networks' own inputs, as the reference that they are compared with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd.features.vocabulary import Vocabulary
from rankd_training.boosting import LightGbmDataset, boosted_scores
from rankd_training.io.columns import Index
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import Samples
from rankd_training.samples.splits import DataSplit
from rankd_training.samples.statistics import count_ids, fit_schema

_SETTINGS = {
    "objective": "binary",
    "metric": "auc",
    "learning_rate": 0.1,
    "num_leaves": 255,
    "early_stopping_round": 50,
    "seed": 0,
}
_LIST_VALUES = 4  # this many first values of a tags or text field become a categorical column each


def lightgbm_scores(samples: Samples, split: DataSplit, schema: Schema) -> NDArray[np.float32]:
    """Fit LightGBM and return its scores of the test rows. It reads every field and the counters, but no history."""
    schema = fit_schema(schema.model_copy(update={"history_length": 0, "history_fields": ()}), samples, split.train)
    batches = Batches(samples, schema, Vocabulary(count_ids(schema, samples, split.train)[0], schema.reserved_rows))

    def table(groups: Index) -> tuple[NDArray[np.float32], int]:
        """Return the features of these requests' rows, and how many of the first columns are categorical."""
        parts = []
        categories = 0
        for batch in batches.of(groups, 4096):
            features, categories = _flatten(batch.inputs)
            parts.append(features[batch.mask])
        return np.concatenate(parts), categories

    def data(groups: Index) -> LightGbmDataset:
        features, categories = table(groups)
        rows = samples.rows_of(groups)
        return LightGbmDataset(
            data=features,
            label=samples.targets[rows, 0],
            weight=samples.weights[rows],
            categorical_feature=list(range(categories)),
        )

    task = {"objective": "l2", "metric": "l2"} if schema.heads[0].regression else {}
    return boosted_scores(_SETTINGS | task, 2000, data(split.train), data(split.validation), table(split.test)[0])


def _flatten(inputs: Inputs) -> tuple[NDArray[np.float32], int]:
    """Join a batch's inputs into one array [B, N, columns], and tell how many of the first columns are categorical."""
    candidates = max(array.shape[1] for array in inputs.values())
    categories: list[NDArray[Any]] = []
    numbers: list[NDArray[Any]] = []
    for name, array in inputs.items():
        if ".list" in name:
            array = np.pad(array, ((0, 0), (0, 0), (0, _LIST_VALUES)))[:, :, :_LIST_VALUES]
        array = array.repeat(candidates // array.shape[1], 1)  # The user's side is repeated for each candidate.
        (categories if array.dtype == np.int32 else numbers).append(array)
    return np.concatenate(categories + numbers, 2, dtype=np.float32), sum(array.shape[2] for array in categories)
