"""How much a model leans on each field: what it loses when rows swap that field's values."""

from collections.abc import Iterator

import numpy as np
import torch

from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd_training.evaluate.metrics import quality
from rankd_training.fit.stage import tensors
from rankd_training.fit.trainer import Trainer
from rankd_training.io.columns import Index

_ROWS = 10_000
Columns = list[tuple[str, slice]]  # inputs, each with a span of its last axis


def importance(trainer: Trainer, groups: Index) -> dict[str, float]:
    """The main head's fall in AUC, or in R² / 2, on rows that it has not learned; the largest first."""
    random, samples, table = np.random.default_rng(0), trainer.samples, trainer.whole_table()
    groups = groups[:: 1 + int(samples.sizes[groups].sum()) // _ROWS]
    if not (batches := list(trainer.batches.of(groups, 512, random))):
        return {}
    labels = np.concatenate([samples.targets[batch.rows[batch.mask]] for batch in batches])

    @torch.no_grad()
    def measured(columns: Columns) -> float:
        heads = [trainer.scorer.eval()(table, tensors(_swapped(b.inputs, columns))).numpy()[b.mask] for b in batches]
        return next(iter(quality(samples.heads[:1], labels, np.concatenate(heads)).values()), 0.0)

    whole = measured([])
    falls = {name: whole - measured(columns) for name, columns in _parts(trainer.schema, batches[0].inputs)}
    return dict(sorted(falls.items(), key=lambda entry: -entry[1]))


def _swapped(inputs: Inputs, columns: Columns) -> Inputs:
    """Each request of a shuffled batch takes its neighbour's."""
    changed = {name: inputs[name].copy() for name, _ in columns}
    for name, span in columns:
        changed[name][..., span] = np.roll(inputs[name][..., span], 1, 0)
    return inputs | changed


def _parts(schema: Schema, inputs: Inputs) -> Iterator[tuple[str, Columns]]:
    for group, fields in {"user": schema.per_request, "item": schema.per_candidate}.items():
        single = lists = dense = 0
        for field in fields:
            columns = [(f"{group}.dense", slice(dense, dense := dense + field.dense_width))] * bool(field.dense_width)
            if field.multi_valued:
                columns, lists = [(f"{group}.list{lists}", slice(None))], lists + 1
            elif not field.dense:
                columns.append((f"{group}.rows", slice(single, single := single + 1)))
            yield f"{field.side}.{field.name}", columns
    for group, event in schema.sequences.items():
        yield f"history of {event}", [(name, slice(None)) for name in inputs if name.startswith(f"{group}.")]
    if schema.counters:
        yield "counters", [("item.counters", slice(None))]
