"""What a model reads: its fields, their sides, and what was fitted to them."""

from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict

Side = Literal["user", "context", "item", "candidate"]
FieldType = Literal["category", "number", "tags", "text", "time", "vector"]

HASHED = "category", "tags", "text"  # the types whose values are FeatureIDs
CLICK = "click"
MAX_HISTORY = 500  # the store keeps this many entries, so no model may read more

# The first rows of the embedding table: padding, then an unknown and a missing row for each field.
PADDING_ROW = 0


class Field(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    side: Side
    type: FieldType
    share: str | None = None
    separator: str | None = None
    max_values: int = 64
    dense: bool = False  # a number that joins the dense inputs in place of an embedded bucket
    buckets: int = 32
    edges: tuple[float, ...] = ()  # fitted: where each bucket of a number or an age starts
    size: int = 0  # fitted: a vector's length
    scale: float = 1.0  # fitted: a vector's root mean square

    @property
    def namespace(self) -> str:
        return self.share or self.name

    @property
    def multi_valued(self) -> bool:
        return self.type in ("tags", "text")

    @property
    def dense_width(self) -> int:
        """How many floats the field feeds to the network."""
        return self.size if self.type == "vector" else 2 * self.dense


class Head(BaseModel):
    """One thing that a model predicts."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = CLICK
    regression: bool = False
    after_click: bool = False  # it is predicted given a click, and multiplied by the click's chance
    weight: float = 1.0  # in the loss


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    fields: tuple[Field, ...]
    user_id: str = "user_id"  # the fields of these names take the user's and the item's id
    item_id: str = "item_id"
    history_length: int = 0
    history_fields: tuple[str, ...] = ()
    history_events: tuple[str, ...] = (CLICK,)  # a sequence for each
    session_gap: int = 0  # milliseconds between two entries that start a new session; 0 if the model reads none
    counters: int = 0  # for each candidate: none, or its own and one for each of these fields and labels
    counter_fields: tuple[str, ...] = ()
    click_rate: float = 0.0  # fitted: what the counters' rates are smoothed towards
    heads: tuple[Head, ...] = (Head(),)  # the main one first

    def side(self, side: Side) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.side == side)

    @cached_property
    def per_request(self) -> tuple[Field, ...]:
        return self.side("user") + self.side("context")

    @cached_property
    def per_candidate(self) -> tuple[Field, ...]:
        return self.side("item") + self.side("candidate")

    @cached_property
    def per_history_entry(self) -> tuple[Field, ...]:
        return tuple(field for field in self.side("item") if field.name in self.history_fields)

    @cached_property
    def sequences(self) -> dict[str, str]:
        """The event type of each history, by the prefix of its inputs."""
        events = self.history_events if self.history_length else ()
        return {f"history{k or ''}": event for k, event in enumerate(events)}

    @property
    def reserved_rows(self) -> int:
        return 1 + 2 * len(self.fields)

    def unknown_row(self, field: Field) -> int:
        return 1 + 2 * self.fields.index(field)

    def missing_row(self, field: Field) -> int:
        return self.unknown_row(field) + 1
