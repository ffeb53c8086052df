"""Feature dropout: hiding ids, histories and counters in training, so that the network learns to handle cold start."""

from collections.abc import Mapping

import numpy as np

from rankd.features.counters import COLD_START_FEATURES, DECAYING_FEATURES, FEATURES
from rankd.features.encoder import Inputs
from rankd.features.schema import PADDING_ROW, Field, Schema
from rankd.features.user_counters import ITEM_INPUT, USER_INPUT

_MISSING_RATE = 0.01  # a field that the training rows always have can still be absent from a request
_COUNTERS_RATE = 0.02


class FeatureDropout:
    """Hides a random part of each batch's features. That is what trains each field's unknown and missing rows."""

    def __init__(self, schema: Schema, unknown_rates: Mapping[Field, float], history_rate: float) -> None:
        """The rates say how often each field's ids become unknown, and how often a history is cut."""
        self._schema = schema
        self._unknown_rates = unknown_rates
        self._history_rate = history_rate

    def __call__(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        schema, inputs = self._schema, dict(inputs)
        groups = {"user": schema.per_request, "item": schema.per_candidate}
        groups |= dict.fromkeys(schema.sequences, schema.per_history_entry)
        for group, fields in groups.items():
            for k, field in enumerate(field for field in fields if field.multi_valued):
                inputs[f"{group}.list{k}"] = self._hide_ids(inputs[f"{group}.list{k}"], [field], random)
            if single_valued := [field for field in fields if not field.multi_valued and not field.dense]:
                inputs[f"{group}.rows"] = self._hide_ids(inputs[f"{group}.rows"], single_valued, random)
        for group in schema.sequences:
            inputs[f"{group}.mask"] = self._cut_histories(inputs[f"{group}.mask"], random)
        if (counters := inputs.get("item.counters")) is not None:
            inputs["item.counters"] = _hide_counters(counters, random)
        if schema.user_counters:  # Some users are made to look new.
            kept = random.random((len(inputs[USER_INPUT]), 1, 1)) >= self._history_rate
            inputs |= {name: inputs[name] * kept for name in (USER_INPUT, ITEM_INPUT)}
        return inputs

    def _hide_ids(self, rows: np.ndarray, fields: list[Field], random: np.random.Generator) -> np.ndarray:
        """Replace some embedding rows of these fields by the field's unknown row, and a few by its missing row."""
        rates = np.array([self._unknown_rates.get(field, 0.0) for field in fields])
        unknown = np.array([self._schema.unknown_row(field) for field in fields], np.int32)
        missing = np.array([self._schema.missing_row(field) for field in fields], np.int32)
        if fields[0].multi_valued:
            missing = np.where(np.arange(rows.shape[2]) == 0, missing, np.int32(PADDING_ROW))
        rows = np.where((rows >= self._schema.reserved_rows) & (random.random(rows.shape) < rates), unknown, rows)
        absent = random.random((*rows.shape[:2], len(fields))) < _MISSING_RATE
        return np.where(absent & [field.type != "vector" for field in fields], missing, rows)

    def _cut_histories(self, mask: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Cut some histories. A cut one is empty half of the time, and otherwise keeps some of its newest entries."""
        kept = (random.uniform(-1, 1, len(mask)) * mask.sum(axis=1))[:, None]
        cut = random.random((len(mask), 1)) < self._history_rate
        return np.asarray(mask * ~(cut & (np.arange(mask.shape[1]) >= kept)))


def _hide_counters(counters: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Give some requests the counters of an empty store, and as many those of a log that ended long ago."""
    draw = random.random((len(counters), 1, 1, 1))
    emptied = draw < _COUNTERS_RATE
    hidden = emptied | ((draw < 2 * _COUNTERS_RATE) & DECAYING_FEATURES)
    long_ago = np.where(np.arange(FEATURES) < 2, COLD_START_FEATURES[0], COLD_START_FEATURES)
    by_counter = counters.reshape(*counters.shape[:2], -1, FEATURES)
    return np.where(hidden, np.where(emptied, COLD_START_FEATURES, long_ago), by_counter).reshape(counters.shape)
