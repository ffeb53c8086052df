"""What is fitted to the training rows before any network: the schema's bucket edges, and the ids' frequencies."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Buckets
from rankd.features.ids import MISSING_ID
from rankd.features.schema import Field, Schema
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples

_GROUPS_AT_ONCE = 20_000
_KEPT_OF_A_PERIOD, _KEPT_IN_ALL = 1000, 20_000


def fit_schema(schema: Schema, samples: Samples, groups: Index) -> Schema:
    fields = []
    for field in schema.fields:
        if field.type in ("number", "time"):
            field = _with_edges(field, _numbers(field, samples, groups))
        elif field.type == "vector":
            field = _with_scale(field, samples, groups)
        fields.append(field)
    rate = float(samples.labels[samples.rows_of(groups)].mean())
    return Schema.model_validate(schema.model_dump() | {"fields": fields, "click_rate": rate})


def keep_numbers(
    schema: Schema, samples: Samples, groups: Index, kept: dict[str, list[float]], *, refit: bool
) -> Schema:
    """With edges from the values of all periods so far, of which `kept` holds a sample.

    Unless `refit`, edges are frozen; but a field that has had no values to fit to yet is still fitted.
    """
    fields = []
    for field in schema.fields:
        values = kept.pop(name := f"{field.side}.{field.name}", [])
        if field.type in ("number", "time") and (refit or not field.edges):
            new = np.sort(_numbers(field, samples, groups))
            kept[name] = values + _thinned(new[~np.isnan(new)], _KEPT_OF_A_PERIOD).tolist()
            kept[name] = _thinned(np.sort(kept[name]), _KEPT_IN_ALL).tolist()
            field = _with_edges(field, np.array(kept[name]))
        elif field.type == "vector" and field.scale == 1:
            field = _with_scale(field, samples, groups)
        fields.append(field)
    return Schema.model_validate(schema.model_dump() | {"fields": fields})


def _thinned(values: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    return values.take(np.linspace(0, len(values) - 1, min(most, len(values))).astype(np.intp))


def _with_scale(field: Field, samples: Samples, groups: Index) -> Field:
    vectors = samples.of(field).parsed[samples.uses(field, groups) > 0]
    present = vectors[~np.isnan(vectors)]
    scale = float(np.hypot.reduce(present / len(present) ** 0.5)) if present.any() else 1.0
    return field.model_copy(update={"size": vectors.shape[1], "scale": scale})


def _with_edges(field: Field, values: NDArray[np.float64]) -> Field:
    edges = _edges(values, field.buckets)
    if field.dense and edges:  # a rank starts at the smallest value
        edges = (float(np.nanmin(values)), *edges)
    return field.model_copy(update={"edges": edges})


def count_ids(schema: Schema, samples: Samples, groups: Index) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    """The FeatureIDs that the groups' rows hold, histories included, sorted; and how many rows hold each."""
    ids, counts = [np.zeros(0, np.uint64)], [np.zeros(0)]
    for field in schema.fields:
        if field.type == "vector" or field.dense:
            continue
        if field.type == "time":
            values: NDArray[Any] = _numbers(field, samples, groups)[:, None]
            weights = np.ones(len(values))
        else:
            values = samples.of(field).parsed
            weights = samples.uses(field, groups)
        if field in schema.per_history_entry:
            for codes, rows in _history_codes(field, schema, samples, groups):
                weights += np.bincount(codes, rows, len(values))
        if field.type in ("number", "time"):
            values = Buckets(field).ids(values)
        seen = (values != MISSING_ID) & (weights[:, None] > 0)
        ids.append(values[seen])
        counts.append(np.broadcast_to(weights[:, None], values.shape)[seen])
    unique, inverse = np.unique(np.concatenate(ids), return_inverse=True)
    return unique, np.bincount(inverse, np.concatenate(counts)).astype(np.float64)


def _numbers(field: Field, samples: Samples, groups: Index) -> NDArray[np.float64]:
    values: NDArray[np.float64] = samples.of(field).parsed[samples.codes(field, groups), 0]
    return np.repeat(samples.moments[groups], samples.sizes[groups]) - values if field.type == "time" else values


def _history_codes(field: Field, schema: Schema, samples: Samples, groups: Index) -> Iterator[tuple[Index, Index]]:
    for start, histories in product(range(0, len(groups), _GROUPS_AT_ONCE), samples.sequences.values()):
        part = groups[start : start + _GROUPS_AT_ONCE]
        items, _, mask = histories.recent(part, schema.history_length)
        group = part[mask.nonzero()[0]]
        yield samples.of(field).at(items[mask], samples.times[group]), samples.sizes[group]


def _edges(values: NDArray[np.float64], buckets: int) -> tuple[float, ...]:
    """Each edge is the next value after a quantile, so that a column of mostly zeros still sets its others apart."""
    values = values[~np.isnan(values)]
    if len(distinct := np.unique(values)) <= buckets:
        return tuple(distinct[1:].tolist())
    quantiles = np.quantile(values, np.arange(1, buckets) / buckets, method="lower")
    return tuple(np.unique(distinct.take(distinct.searchsorted(quantiles, "right"), mode="clip")).tolist())
