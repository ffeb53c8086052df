"""Permutation importance: how much quality a model loses when requests swap one field's values."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Inputs
from rankd.features.input_parts import InputPart, feature_parts
from rankd_training.evaluate.metrics import quality
from rankd_training.io.columns import Index
from rankd_training.samples.batches import Batches

_SAMPLED_ROWS = 10_000


def permutation_importance(
    batches: Batches, groups: Index, predict: Callable[[Inputs], NDArray[np.float32]]
) -> dict[str, float]:
    """Return the main head's fall in AUC, or in R² / 2, for each field, largest first.

    The model must not have learned `groups`.
    """
    samples = batches.samples
    groups = groups[:: 1 + int(samples.sizes[groups].sum()) // _SAMPLED_ROWS]
    shuffled = list(batches.of(groups, 512, np.random.default_rng(0)))
    if not shuffled:
        return {}
    labels = np.concatenate([samples.targets[batch.rows[batch.mask]] for batch in shuffled])

    def quality_with_swapped(parts: list[InputPart]) -> float:
        heads = np.concatenate([predict(_swapped(batch.inputs, parts))[batch.mask] for batch in shuffled])
        return quality(samples.heads[:1], labels, heads).get(samples.heads[0].name, 0.0)

    intact = quality_with_swapped([])
    fields = feature_parts(batches.schema, shuffled[0].inputs)
    falls = {name: intact - quality_with_swapped(parts) for name, parts in fields}
    return dict(sorted(falls.items(), key=lambda entry: -entry[1]))


def _swapped(inputs: Inputs, parts: list[InputPart]) -> Inputs:
    """Give each request its neighbour's values in these parts. The batch is shuffled, so that is a random swap."""
    changed = {name: inputs[name].copy() for name, _ in parts}
    for name, span in parts:
        changed[name][..., span] = np.roll(inputs[name][..., span], 1, 0)
    return inputs | changed
