"""The statistics that are fitted to the training rows before the network is: bucket edges, scales and id counts."""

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
_KEPT_PER_PERIOD = 1000  # values of a numeric field, sampled from each period
_KEPT_IN_ALL = 20_000


def fit_schema(schema: Schema, samples: Samples, groups: Index) -> Schema:
    """Return the schema with bucket edges, vector scales and the click rate fitted to the groups' rows."""
    fields = []
    for field in schema.fields:
        if field.type in ("number", "time"):
            field = _with_edges(field, _numbers(field, samples, groups))
        elif field.type == "vector":
            field = _with_scale(field, samples, groups)
        fields.append(field)
    rate = float(samples.labels[samples.rows_of(groups)].mean())
    return Schema.model_validate(schema.model_dump() | {"fields": fields, "click_rate": rate})


def update_schema(
    schema: Schema, samples: Samples, groups: Index, kept: dict[str, list[float]], *, refit: bool
) -> Schema:
    """Update the schema from one period of the online loop.

    Bucket edges are fitted to the values of all periods so far. `kept` holds a sample of those for each field, and is
    updated in place. Unless `refit` is set, edges and scales are frozen, except in a field that has had no values yet.
    """
    fields = []
    for field in schema.fields:
        name = f"{field.side}.{field.name}"
        earlier = kept.pop(name, [])
        if field.type in ("number", "time") and (refit or not field.edges):
            new = _quantile_sample(_without_nan(_numbers(field, samples, groups)), _KEPT_PER_PERIOD)
            values = _quantile_sample(np.array(earlier + new.tolist(), np.float64), _KEPT_IN_ALL)
            kept[name] = values.tolist()
            field = _with_edges(field, values)
        elif field.type == "vector" and field.scale == 1:
            field = _with_scale(field, samples, groups)
        fields.append(field)
    return Schema.model_validate(schema.model_dump() | {"fields": fields})


def _without_nan(values: NDArray[np.float64]) -> NDArray[np.float64]:
    missing: NDArray[np.bool_] = np.isnan(values)
    return values[~missing]


def _quantile_sample(values: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """Return at most `most` of the values, sorted and evenly spaced by rank."""
    ranks: Index = np.linspace(0, len(values) - 1, min(most, len(values))).astype(np.intp)
    return np.sort(values).take(ranks)


def _with_scale(field: Field, samples: Samples, groups: Index) -> Field:
    """Give a vector field its length, and as its scale the root mean square of its distinct vectors' entries."""
    vectors = samples.of(field).parsed[samples.code_counts(field, groups) > 0]
    present = vectors[~np.isnan(vectors)]
    scale = float(np.hypot.reduce(present / len(present) ** 0.5)) if present.any() else 1.0
    return field.model_copy(update={"size": vectors.shape[1], "scale": scale})


def _with_edges(field: Field, values: NDArray[np.float64]) -> Field:
    """Give a number or a time field the bucket edges of these values."""
    edges = _edges(values, field.buckets)
    if field.dense and edges:  # a dense field is read as a rank among its edges, which starts at the smallest value
        edges = (float(np.nanmin(values)), *edges)
    return field.model_copy(update={"edges": edges})


def count_ids(schema: Schema, samples: Samples, groups: Index) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    """Return the sorted FeatureIDs in the groups' rows and their histories, and how many rows hold each."""
    ids: list[NDArray[np.uint64]] = [np.zeros(0, np.uint64)]
    counts: list[NDArray[np.float64]] = [np.zeros(0)]
    for field in schema.fields:
        if field.type == "vector" or field.dense:
            continue
        if field.type == "time":
            values: NDArray[Any] = _numbers(field, samples, groups)[:, None]
            weights = np.ones(len(values))
        else:
            values = samples.of(field).parsed
            weights = samples.code_counts(field, groups)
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
    """Return each row's value of a number field, or its age in a time field. A missing value is NaN."""
    values: NDArray[np.float64] = samples.of(field).parsed[samples.codes(field, groups), 0]
    return np.repeat(samples.moments[groups], samples.sizes[groups]) - values if field.type == "time" else values


def _history_codes(field: Field, schema: Schema, samples: Samples, groups: Index) -> Iterator[tuple[Index, Index]]:
    """Yield, in chunks, the field's code for each entry of the groups' histories, and how many rows see the entry."""
    for start, histories in product(range(0, len(groups), _GROUPS_AT_ONCE), samples.sequences.values()):
        part = groups[start : start + _GROUPS_AT_ONCE]
        items, _, mask = histories.recent(part, schema.history_length)
        group = part[mask.nonzero()[0]]
        yield samples.of(field).at(items[mask], samples.times[group]), samples.sizes[group]


def _edges(values: NDArray[np.float64], buckets: int) -> tuple[float, ...]:
    """Return the edges of up to `buckets` buckets that hold about equally many of the values.

    Each edge is the next value after a quantile, so that a column of mostly zeros still sets its other values apart.
    """
    values = _without_nan(values)
    distinct: NDArray[np.float64] = np.unique(values)
    if len(distinct) <= buckets:
        return tuple(distinct[1:].tolist())
    quantiles = np.quantile(values, np.arange(1, buckets) / buckets, method="lower")
    following: Index = distinct.searchsorted(quantiles, "right")
    edges: NDArray[np.float64] = distinct.take(following, mode="clip")
    return tuple(np.unique(edges).tolist())
