"""The explain step, which runs only on request: say what the served scores were made of."""

import asyncio
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from rankd.errors import StoreUnavailable
from rankd.features.counters import CLICKED, SHOWN, as_of
from rankd.features.encoder import Encoder, Inputs
from rankd.features.ids import is_missing
from rankd.ranking.candidates import CandidateList
from rankd.ranking.contributions import contributions
from rankd.ranking.messages import Attended, Explanation, ItemExplanation, Used
from rankd.ranking.model import ServedModel
from rankd.store.feature_store import FeatureStore
from rankd.validation import Features


async def explain(candidates: CandidateList, model: ServedModel, store: FeatureStore) -> CandidateList:
    """Describe the user's features and histories, and each served item's inputs, and what they did.

    It reads the very inputs that the score step used, and changes no score.
    """
    encoder, now, served = model.bundle.encoder, candidates.now, candidates.served
    user_rows = encoder.user.rows_at(candidates.user, now)[0, 0]
    oldest_first = [history[::-1] for history in candidates.histories]
    candidates.explanation = Explanation(
        features=_used_values(encoder.user, user_rows, candidates.user_values),
        histories=dict(zip(model.history_events, oldest_first, strict=True)),
    )
    if served.indices:
        item_rows = encoder.item.rows_at(candidates.items, now)[served.indices]
        item_values = await _raw_item_values(candidates, model, store)
        candidates.item_explanations = [
            ItemExplanation(_used_values(encoder.item, rows, values))
            for rows, values in zip(item_rows, item_values, strict=True)
        ]
        _add_counters(candidates, model)
        inputs = candidates.network_inputs(model, served.indices)
        _add_network_weights(candidates, model, inputs)
        # The network runs again for each feature, which would hold up other requests on the event loop.
        by_item = await asyncio.to_thread(contributions, model.bundle, inputs)
        for item, found in zip(candidates.item_explanations, by_item, strict=True):
            item.contributions = found
    return candidates


def _used_values(encoder: Encoder, rows: NDArray[np.int32], values: Features) -> dict[str, Used]:
    """Each raw value of one user or item, and whether its embedding `rows` show it as known, unknown or missing."""
    used = {}
    for field, unknown, count in encoder.count_unknown(rows[None]):
        value = values.get(field.name)
        if unknown:
            used[field.name] = Used(value, "unknown" if unknown == count else "partly unknown")
        else:
            known = count or (field.dense_width and not is_missing(value))  # a dense value has no row of its own
            used[field.name] = Used(value, "known" if known else "missing")
    return used


async def _raw_item_values(candidates: CandidateList, model: ServedModel, store: FeatureStore) -> list[Features]:
    """The served items' raw values. They are read from the store, since the cache holds only encoded ones."""
    served, schema = candidates.served, model.schema
    records: list[Features] = [{}] * len(served.keys)
    with suppress(StoreUnavailable):
        records = await store.items(served.keys, quick=True)
    names = [field.name for field in schema.side("item")]
    return [
        {name: record.get(name) for name in names} | {schema.item_id: key} | candidates.inline.get(index, {})
        for index, key, record in zip(served.indices, served.keys, records, strict=True)
    ]


def _add_counters(candidates: CandidateList, model: ServedModel) -> None:
    if candidates.counters is None:
        return
    counts = as_of(candidates.counters[candidates.served.indices], candidates.now)
    names = model.schema.item_id, *model.schema.counter_fields
    for k, item in enumerate(candidates.item_explanations):
        item.counters = {
            name: {"shown": counts[SHOWN, k, j].tolist(), "clicked": counts[CLICKED, k, j].tolist()}
            for j, name in enumerate(names)
        }


def _add_network_weights(candidates: CandidateList, model: ServedModel, inputs: Inputs) -> None:
    """Add the field weights and the attention from inside the network, if the model has them."""
    labels = model.bundle.manifest.explains
    if not labels:
        return
    outputs = dict(zip(labels, model.bundle.explain_graph.run(list(labels), inputs), strict=True))
    history = candidates.histories[0] if candidates.histories else []
    for k, item in enumerate(candidates.item_explanations):
        if "field_weights" in outputs:
            weights = zip(labels["field_weights"], outputs["field_weights"][0, k].tolist(), strict=True)
            # "user." is the stand-in field of a model that has no user or context fields.
            item.field_weights = {name: weight for name, weight in weights if name != "user."}
        if "attention" in outputs:
            # An empty history still has a weight, for its padding.
            newest_first = map(Attended, history, outputs["attention"][0, k].tolist(), strict=False)
            item.attention = list(newest_first)[::-1]
