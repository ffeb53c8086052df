"""Requests of several shapes, on which a graph must agree with torch."""

import numpy as np

from rankd.features.encoder import Inputs
from rankd_training.fit.trainer import Trainer
from rankd_training.io.columns import Index

_SHAPES = (1, 1, 0), (1, 2, 1), (3, 7, 5), (1, 100, 500)  # requests, candidates, history entries at most


def probe_requests(trainer: Trainer, groups: Index) -> list[Inputs]:
    """Users and items of the groups, paired at random and with some of their ids unknown."""
    random, samples, probes = np.random.default_rng(0), trainer.samples, []
    longest = groups[np.argsort(-samples.histories.lengths(groups), kind="stable")]
    for requests, candidates, entries in _SHAPES:
        rows = random.choice(samples.rows_of(groups), (requests, candidates))
        inputs = trainer.dropout(trainer.batches.inputs(np.resize(longest, requests), rows), random)
        for name in [name for name in inputs if name.startswith("history")]:
            inputs[name] = np.ascontiguousarray(inputs[name][:, : max(entries, 1)]) * (
                entries > 0 or not name.endswith(".mask")
            )
        probes.append(inputs)
    return probes
