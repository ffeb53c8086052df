"""What a ranking's scores were made of."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.errors import StoreUnavailable
from rankd.features.counters import CLICKED, SHOWN, States, as_of
from rankd.features.encoder import Encoder, Inputs
from rankd.features.ids import is_missing
from rankd.ranking.candidates import Candidates
from rankd.ranking.messages import Attended, Features, ItemExplanation, Used
from rankd.ranking.model import Chosen, ServedModel
from rankd.store.feature_store import FeatureStore


def used(encoder: Encoder, rows: NDArray[np.int32], values: Features) -> dict[str, Used]:
    """For one record: its encoded rows, and the raw values that they came from."""
    found = {}
    for field, unknown, count in encoder.count_unknown(rows[None]):
        value = values.get(field.name)
        if unknown:
            found[field.name] = Used(value, "unknown" if unknown == count else "partly unknown")
        else:
            known = count or (field.dense_width and not is_missing(value))
            found[field.name] = Used(value, "known" if known else "missing")
    return found


class Scoring(NamedTuple):
    """What a request's candidates were scored on."""

    model: ServedModel
    candidates: Candidates
    inputs: Callable[[Chosen], Inputs]
    rows: NDArray[np.int32]
    states: States | None
    history: list[str]  # newest first
    now: int

    async def explain(self, chosen: list[int], store: FeatureStore) -> list[ItemExplanation]:
        bundle, schema, records = self.model.bundle, self.model.schema, await self._records(chosen, store)
        found = [ItemExplanation(used(bundle.encoder.item, *x)) for x in zip(self.rows[chosen], records, strict=True)]
        names = bundle.manifest.explains
        inside = dict(zip(names, bundle.explaining.run(list(names), self.inputs(chosen)), strict=True)) if names else {}
        counts = None if self.states is None else as_of(self.states[chosen], self.now)
        for k, item in enumerate(found):
            if "field_weights" in inside:
                weights = zip(names["field_weights"], inside["field_weights"][0, k].tolist(), strict=True)
                item.field_weights = {name: weight for name, weight in weights if name != "user."}
            if "attention" in inside:
                item.attention = list(map(Attended, self.history, inside["attention"][0, k].tolist(), strict=False))[
                    ::-1
                ]
            if counts is not None:
                item.counters = {
                    name: {"shown": counts[SHOWN, k, j].tolist(), "clicked": counts[CLICKED, k, j].tolist()}
                    for j, name in enumerate((schema.item_id, *schema.counter_fields))
                }
        return found

    async def _records(self, chosen: list[int], store: FeatureStore) -> list[Features]:
        """The raw values. The cache holds only encoded ones."""
        keys, schema = [self.candidates.keys[k] for k in chosen], self.model.schema
        own = self.candidates.inline
        stored: list[Features] = [{}] * len(keys)
        with suppress(StoreUnavailable):
            stored = await store.items(keys, quick=True)
        return [
            {f.name: record.get(f.name) for f in schema.side("item")} | {schema.item_id: key} | own.get(k, {})
            for k, key, record in zip(chosen, keys, stored, strict=True)
        ]
