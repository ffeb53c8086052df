"""What a ranking's scores were made of."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rankd.features.counters import CLICKED, SHOWN, States, as_of
from rankd.features.encoder import Encoder, Inputs
from rankd.features.ids import is_missing
from rankd.ranking.messages import Attended, Features, ItemExplanation, Used
from rankd.ranking.model import ServedModel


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


def explain_items(
    model: ServedModel,
    inputs: Inputs,
    rows: NDArray[np.int32],
    records: Sequence[Features],
    states: States | None,
    history: list[str],
    now: int,
) -> list[ItemExplanation]:
    """`inputs` are the graph's for these items, and `history` is newest first."""
    found = [ItemExplanation(used(model.bundle.encoder.item, *pair)) for pair in zip(rows, records, strict=True)]
    names = model.bundle.manifest.explains
    inside = dict(zip(names, model.bundle.explaining.run(list(names), inputs), strict=True)) if names else {}
    counts, counted = (
        None if states is None else as_of(states, now),
        (model.schema.item_id, *model.schema.counter_fields),
    )
    for k, item in enumerate(found):
        if "field_weights" in inside:
            weights = zip(names["field_weights"], inside["field_weights"][0, k].tolist(), strict=True)
            item.field_weights = {name: weight for name, weight in weights if name != "user."}
        if "attention" in inside:
            item.attention = list(map(Attended, history, inside["attention"][0, k].tolist()))[::-1]
        if counts is not None:
            item.counters = {
                name: {"shown": counts[SHOWN, k, j].tolist(), "clicked": counts[CLICKED, k, j].tolist()}
                for j, name in enumerate(counted)
            }
    return found
