"""Probes are sample requests of several shapes, with which a graph is checked.

The export compares the graph's scores for them with torch's. They are then stored in the bundle, so that a worker can
repeat the check before it serves that version.
"""

import numpy as np

from rankd.features.encoder import Inputs
from rankd_training.fit.trainer import Trainer
from rankd_training.io.columns import Index

_SHAPES = (1, 1, 0), (1, 2, 1), (3, 7, 5), (1, 100, 500)  # B, N, and the largest T


def probe_requests(trainer: Trainer, groups: Index) -> list[Inputs]:
    """Build one probe of each shape from the groups' users and items, paired at random and with some ids unknown."""
    random = np.random.default_rng(0)
    samples = trainer.samples
    longest_history_first = groups[np.argsort(-samples.histories.lengths(groups), kind="stable")]
    probes = []
    for requests, candidates, history_length in _SHAPES:
        rows = random.choice(samples.rows_of(groups), (requests, candidates))
        inputs = trainer.batches.inputs(np.resize(longest_history_first, requests), rows)
        probes.append(_cut_histories(trainer.dropout(inputs, random), history_length))
    return probes


def _cut_histories(inputs: Inputs, length: int) -> Inputs:
    """Keep the newest `length` entries of each history. An empty history is one entry of padding."""
    cut = dict(inputs)
    for name, array in inputs.items():
        if name.startswith("history"):
            kept = np.ascontiguousarray(array[:, : max(length, 1)])
            cut[name] = np.zeros_like(kept) if length == 0 and name.endswith(".mask") else kept
    return cut
