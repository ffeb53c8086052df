"""Hiding ids, histories and counters in training, so that the network learns what to do when it meets a stranger."""

from collections.abc import Mapping

import numpy as np

from rankd.features.counters import FADING, FEATURES, UNCOUNTED
from rankd.features.encoder import Inputs
from rankd.features.schema import PADDING_ROW, Field, Schema

MISSING_RATE = 0.01  # a field that the training rows always have can still be absent from a request
COUNTERS_RATE = 0.02


class FeatureDropout:
    def __init__(self, schema: Schema, unknown_rates: Mapping[Field, float], history_rate: float) -> None:
        self._schema, self._rates, self._history_rate = schema, unknown_rates, history_rate

    def __call__(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        schema, inputs = self._schema, dict(inputs)
        groups = {"user": schema.per_request, "item": schema.per_candidate}
        groups |= dict.fromkeys(schema.sequences, schema.per_history_entry)
        for group, fields in groups.items():
            single = [field for field in fields if not field.multi_valued and not field.dense]
            lists = [field for field in fields if field.multi_valued]
            columns = {f"{group}.list{k}": [field] for k, field in enumerate(lists)} | {f"{group}.rows": single}
            for name, owners in columns.items():
                if owners:
                    inputs[name] = self._hide(inputs[name], owners, random)
        for name in (f"{group}.mask" for group in schema.sequences):
            mask = inputs[name]
            # A cut history is empty half of the time, and otherwise keeps some of its newest entries.
            kept = (random.uniform(-1, 1, len(mask)) * mask.sum(axis=1))[:, None]
            cut = random.random((len(mask), 1)) < self._history_rate
            inputs[name] = mask * ~(cut & (np.arange(mask.shape[1]) >= kept))
        if (counts := inputs.get("item.counters")) is not None:
            inputs["item.counters"] = _hide_counters(counts, random)
        return inputs

    def _hide(self, rows: np.ndarray, owners: list[Field], random: np.random.Generator) -> np.ndarray:
        rates = np.array([self._rates.get(field, 0.0) for field in owners])
        unknown = np.array([self._schema.unknown_row(field) for field in owners], np.int32)
        missing = np.array([self._schema.missing_row(field) for field in owners], np.int32)
        if owners[0].multi_valued:
            missing = np.where(np.arange(rows.shape[2]) == 0, missing, np.int32(PADDING_ROW))
        rows = np.where((rows >= self._schema.reserved_rows) & (random.random(rows.shape) < rates), unknown, rows)
        absent = random.random((*rows.shape[:2], len(owners))) < MISSING_RATE
        return np.where(absent & [field.type != "vector" for field in owners], missing, rows)


def _hide_counters(counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Some requests get the counters of an empty store, and as many those of a log that ended long ago."""
    draw = random.random((len(counts), 1, 1, 1))
    hidden = (draw < COUNTERS_RATE) | ((draw < 2 * COUNTERS_RATE) & FADING)
    quiet = np.where(draw < COUNTERS_RATE, UNCOUNTED, np.where(np.arange(FEATURES) < 2, UNCOUNTED[0], UNCOUNTED))
    return np.where(hidden, quiet, counts.reshape(*counts.shape[:2], -1, FEATURES)).reshape(counts.shape)
