"""A rank request and its reply, for HTTP and Python alike, and errors that name the bad field of a request."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
import numpy as np
from pydantic import BaseModel, Field, ValidationError, with_config

from rankd.errors import InvalidRequest
from rankd.validation import STRICT, Features, Id, Many, Moment, Name


@with_config(STRICT)
class Candidate(TypedDict):
    """An item to rank, with features that override its stored ones for this request."""

    id: Id
    features: NotRequired[Features | None]


class RankRequest(BaseModel):
    """The candidates to rank, and the user and context to rank them for."""

    model_config = STRICT

    candidates: Many[Annotated[str | int | Candidate | float | bool, Field(union_mode="left_to_right")]]
    user_id: Id | None = None
    context: Features | None = None
    user: Features | None = Field(None, description="Features that override the stored profile.")
    history: Many[Id] | None = Field(None, description="Item ids, oldest first, in place of the stored ones.")
    top_k: Annotated[int, Field(ge=1)] | None = None
    model: str | None = None
    request_id: Name | None = None
    timestamp: Moment | None = Field(None, description="The moment for ages. It does not rewind the store.")
    explain: bool = Field(False, description="Add the values that were used, and what each contributed to the score.")


class RankOptions(TypedDict, total=False):
    """The keys of a request besides `candidates`, as Python callers give them."""

    user_id: Id | None
    context: Features | None
    user: Features | None
    history: Sequence[Id] | None
    top_k: int | None
    model: str | None
    request_id: str | int | None
    timestamp: str | float | datetime | None
    explain: bool


class Used(msgspec.Struct):
    """A feature's raw value, and whether the model knows that value."""

    value: Any
    status: Literal["known", "unknown", "partly unknown", "missing"]


class Attended(msgspec.Struct):
    """An item in the user's history, and the attention weight that the model gave it."""

    id: str
    weight: float


class ItemExplanation(msgspec.Struct, omit_defaults=True):
    """What went into one item's score."""

    features: dict[str, Used]
    contributions: dict[str, float] = {}  # by feature: the score minus what it would be without that feature
    counters: dict[str, dict[str, list[float]]] | None = None
    field_weights: dict[str, float] | None = None
    attention: list[Attended] | None = None


class Explanation(msgspec.Struct):
    """The user and context features and the histories that all of a request's scores were made from."""

    features: dict[str, Used]
    histories: dict[str, list[str]]  # by event type, oldest first


class Scored(msgspec.Struct, gc=False, omit_defaults=True):
    """One ranked item. Its score is null while there is no model."""

    id: Id
    score: float | None
    scores: dict[str, float] | None = None  # each head's prediction, unless the score is simply the only head
    explain: ItemExplanation | None = None


class Ranking(msgspec.Struct, omit_defaults=True):
    """The reply to a rank request: its items, best first, and the model version that scored them."""

    request_id: str | int
    model: str | None
    version: str | None
    degraded: list[str]  # what the ranking had to do without: "store", "data" or "model"
    ignored: list[str]  # features that were sent, and that the model does not read
    missing: list[str]  # context and candidate fields that the model reads, and that were not sent
    items: list[Scored]
    explain: Explanation | None = None


def as_candidate_list(candidates: Iterable[Any]) -> list[Any]:
    """Make a list of a Python caller's candidates. A string or a dict is iterable too, but is surely a mistake."""
    if isinstance(candidates, str | dict):
        raise InvalidRequest("candidates", "expected a list of ids")
    return list(candidates)


def without_numpy(value: Any) -> Any:
    """Convert numpy's values to Python's, at any depth. Left alone, a numpy integer would be read as a float."""
    if isinstance(value, dict):
        return {name: without_numpy(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [entry if type(entry) in (str, int) else without_numpy(entry) for entry in value]
    if isinstance(value, np.float32):
        return float(str(value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def validated[T](validate: Callable[[Any], T], data: Any, first: int = 0) -> T:
    """Call a pydantic validator, and turn its error into an InvalidRequest that names the JSON field.

    If the data holds only a slice of a list, `first` is the index where that slice starts.
    """
    try:
        return validate(data)
    except ValidationError as errors:
        found = errors.errors(include_url=False, include_input=False)
    # A value that fits no member of a union gets an error from each; the deepest says most.
    paths = [[part for part in error["loc"] if not _names_a_type(part, error)] for error in found]
    path, error = max(zip(paths, found, strict=True), key=lambda pair: len(pair[0]))
    fits_no_member = paths.count(path) > 1
    if first and len(path) > 1 and isinstance(path[1], int):
        path[1] += first
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        message = "no such key"
    elif fits_no_member:
        message = "expected an id: text or a number"
    raise InvalidRequest(field[:300] or "body", message)


def _names_a_type(part: str | int, error: Any) -> bool:
    """Whether this part of an error's location is pydantic's name for a member of a union, and no key of the JSON."""
    is_key = error["type"] == "extra_forbidden" and part is error["loc"][-1]
    return part in ("str", "constrained-str", "int", "float", "bool", "Candidate") and not is_key
