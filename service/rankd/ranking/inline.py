"""Inline features: values that a request brings in `user`, `context` and `candidates[].features`.

They override the stored values for that request only. A bad inline value is refused with its JSON path, whereas a bad
stored value counts as missing.
"""

from typing import Any

import msgspec
import numpy as np

from rankd.errors import InvalidRequest, TooLarge
from rankd.features.encoder import Encoded
from rankd.features.parsing import UnreadableValue, parse
from rankd.ranking.candidates import CandidateList
from rankd.ranking.messages import RankRequest
from rankd.ranking.model import CHUNK, ServedModel
from rankd.slicing import slices, yield_to_event_loop
from rankd.validation import Features

_MAX_INLINE_BYTES = 65_536  # of JSON in a request's `user`, in its `context`, and in each candidate's `features`
_CANDIDATES_MEASURED_AT_ONCE = 512
_CHARACTERS_PARSED_AT_ONCE = 16_000  # which take a few milliseconds

to_json = msgspec.json.Encoder(enc_hook=str).encode  # a Python caller's values can be of any type


def inline_by_side(request: RankRequest) -> dict[str, Features]:
    """The request's `user` and `context` values, by the side of the schema that each may set."""
    return {"user": request.user or {}, "context": request.context or {}}


def check_inline(field: str, size: int) -> None:
    """Refuse inline values that take too many bytes of JSON.

    They go to the journal whole, so that training sees what serving saw, and that needs a limit.
    """
    if size > _MAX_INLINE_BYTES:
        problem = f"its {size} bytes are over the limit of {_MAX_INLINE_BYTES}; send only what a model may read"
        raise TooLarge(field, problem)


def check_user_sizes(request: RankRequest) -> None:
    """Refuse a `user` or a `context` that is over the limit."""
    for side, features in inline_by_side(request).items():
        if features:
            check_inline(side, len(to_json(features)))


async def check_candidate_sizes(candidates: CandidateList) -> None:
    """Refuse a candidate whose features are over the limit.

    Candidates are measured in batches, and one by one only where a whole batch is over the limit.
    """
    indices, features = list(candidates.inline), list(candidates.inline.values())
    for start in range(0, len(features), _CANDIDATES_MEASURED_AT_ONCE):
        if start:
            await yield_to_event_loop()
        batch = features[start : start + _CANDIDATES_MEASURED_AT_ONCE]
        if len(to_json(batch)) > _MAX_INLINE_BYTES:
            for k, values in enumerate(batch, start):
                check_inline(f"candidates[{candidates.positions[indices[k]]}].features", len(to_json(values)))


def user_values(request: RankRequest, user_key: str | None, profile: Features, model: ServedModel) -> Features:
    """The raw values of the model's user and context fields: the stored profile, overridden by the request."""
    values = {name: profile.get(name) for name in model.field_names["user"]}
    for side, features in inline_by_side(request).items():
        for name in model.field_names[side].intersection(features):  # each side sets only its own fields
            values[name] = features[name]
    if user_key is not None:
        values[model.schema.user_id] = user_key
    return values


def encode_user(request: RankRequest, values: Features, model: ServedModel) -> Encoded:
    """Encode the result of `user_values` as [1, 1, …]."""
    encoder = model.bundle.encoder.user
    try:
        return encoder.read([values], strict=True).at(None)
    except ValueError:
        inline = inline_by_side(request)
    for field in encoder.fields:
        try:
            parse(field, [inline[field.side].get(field.name)])
        except UnreadableValue as error:
            raise InvalidRequest(f"{field.side}.{field.name}", str(error)) from None
    # The bad value is not the request's. It was stored before any model knew the field's type.
    return encoder.read([values], strict=False).at(None)


async def apply_candidate_features(candidates: CandidateList, model: ServedModel) -> None:
    """Overwrite the encoded items with the candidates' inline features.

    Many or long values are parsed in slices, and other requests get a turn between those.
    """
    encoder = model.bundle.encoder.item
    for k, field in enumerate(encoder.fields):
        indices, values = candidates.inline_values(field.name)
        if not indices:
            continue
        quick = field.type == "category" and len(values) <= CHUNK
        for span in [slice(0, None)] if quick else slices(_parsing_costs(values), _CHARACTERS_PARSED_AT_ONCE):
            if span.start or len(values) > CHUNK:
                await yield_to_event_loop()
            try:
                parsed = parse(field, values[span])
            except UnreadableValue as error:
                position = candidates.positions[indices[span.start + error.index]]
                raise InvalidRequest(f"candidates[{position}].features.{field.name}", str(error)) from None
            encoder.overwrite(candidates.items, np.array(indices[span]), k, parsed)


def _parsing_costs(values: list[Any]) -> list[int]:
    """The work of parsing each value, in characters of text. An entry of a list costs about as much as a word."""
    return [8 + (len(v) if type(v) is str else 8 * len(v) if type(v) is list else 0) for v in values]
