"""Where each feature lies in the network's inputs, so that it can be swapped or hidden to measure what it does."""

from collections.abc import Iterator
from typing import NamedTuple

from rankd.features import user_counters
from rankd.features.encoder import Inputs
from rankd.features.schema import Schema

_WHOLE = slice(None)


class InputPart(NamedTuple):
    """The share of one input that belongs to a feature."""

    input: str
    span: slice = _WHOLE  # of the input's last axis


def feature_parts(schema: Schema, inputs: Inputs) -> Iterator[tuple[str, list[InputPart]]]:
    """Yield each feature's name and parts. A history counts as one feature, and so does each kind of counters."""
    for group, fields in {"user": schema.per_request, "item": schema.per_candidate}.items():
        next_row = next_list = next_dense = 0
        for field in fields:
            parts = []
            if field.dense_width:
                parts.append(InputPart(f"{group}.dense", slice(next_dense, next_dense + field.dense_width)))
                next_dense += field.dense_width
            if field.multi_valued:
                parts.append(InputPart(f"{group}.list{next_list}"))
                next_list += 1
            elif not field.dense:
                parts.append(InputPart(f"{group}.rows", slice(next_row, next_row + 1)))
                next_row += 1
            yield f"{field.side}.{field.name}", parts
    for group, event in schema.sequences.items():
        yield f"history of {event}", [InputPart(name) for name in inputs if name.startswith(f"{group}.")]
    if schema.counters:
        yield "counters", [InputPart("item.counters")]
    if schema.user_counters:
        yield "user counters", list(map(InputPart, user_counters.INPUTS))
