"""Permutation importance: how much quality a model loses when requests swap one field's values."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd_training.evaluate.metrics import quality
from rankd_training.io.columns import Index
from rankd_training.samples.batches import Batches

_SAMPLED_ROWS = 10_000

InputSlices = list[tuple[str, slice]]  # the inputs that hold one field, each with the field's slice of its last axis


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

    def quality_with_swapped(slices: InputSlices) -> float:
        heads = np.concatenate([predict(_swapped(batch.inputs, slices))[batch.mask] for batch in shuffled])
        return quality(samples.heads[:1], labels, heads).get(samples.heads[0].name, 0.0)

    intact = quality_with_swapped([])
    fields = _field_slices(batches.schema, shuffled[0].inputs)
    falls = {name: intact - quality_with_swapped(slices) for name, slices in fields}
    return dict(sorted(falls.items(), key=lambda entry: -entry[1]))


def _swapped(inputs: Inputs, slices: InputSlices) -> Inputs:
    """Give each request its neighbour's values in these slices. The batch is shuffled, so that is a random swap."""
    changed = {name: inputs[name].copy() for name, _ in slices}
    for name, span in slices:
        changed[name][..., span] = np.roll(inputs[name][..., span], 1, 0)
    return inputs | changed


def _field_slices(schema: Schema, inputs: Inputs) -> Iterator[tuple[str, InputSlices]]:
    """Yield each field's name and where it lies in the inputs. A history is one field, and so are all counters."""
    for group, fields in {"user": schema.per_request, "item": schema.per_candidate}.items():
        next_row = next_list = next_dense = 0
        for field in fields:
            slices: InputSlices = []
            if field.dense_width:
                slices.append((f"{group}.dense", slice(next_dense, next_dense + field.dense_width)))
                next_dense += field.dense_width
            if field.multi_valued:
                slices = [(f"{group}.list{next_list}", slice(None))]
                next_list += 1
            elif not field.dense:
                slices.append((f"{group}.rows", slice(next_row, next_row + 1)))
                next_row += 1
            yield f"{field.side}.{field.name}", slices
    for group, event in schema.sequences.items():
        yield f"history of {event}", [(name, slice(None)) for name in inputs if name.startswith(f"{group}.")]
    if schema.counters:
        yield "counters", [("item.counters", slice(None))]
