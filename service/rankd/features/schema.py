"""The feature schema: the fields that a model reads, the statistics that were fitted to them, and its heads."""

from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict

from rankd.clock import DAY

# User and item fields are kept in the feature store. Context and candidate fields come with each request.
Side = Literal["user", "context", "item", "candidate"]
FieldType = Literal["category", "number", "tags", "text", "time", "vector"]

HASHED_TYPES = "category", "tags", "text"  # the types whose values are FeatureIDs
CLICK, IMPRESSION = "click", "impression"
MAX_HISTORY = 500  # the store keeps this many entries, so no model may read more
MAX_IMPRESSIONS = 120  # the same for impressions; Redis stores a sorted set of up to 128 entries compactly
MAX_IMPRESSION_AGE = 7 * DAY  # no model reads an older one, so the store need not remember every visitor for long

# The embedding table starts with this row, and then has an "unknown" and a "missing" row for each field.
PADDING_ROW = 0


class Field(BaseModel):
    """One feature that a model reads."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    side: Side
    type: FieldType
    share: str | None = None  # another field, whose embeddings this one uses
    separator: str | None = None  # between the tags, or a vector's numbers, in one text
    max_values: int = 64  # the most tags or words that are read
    dense: bool = False  # a number that joins the dense inputs in place of an embedded bucket
    buckets: int = 32
    edges: tuple[float, ...] = ()  # fitted: where each bucket of a number or an age starts
    size: int = 0  # fitted: a vector's length
    scale: float = 1.0  # fitted: a vector's root mean square

    @property
    def namespace(self) -> str:
        """The name that is hashed with a value. Fields with the same namespace share their embeddings."""
        return self.share or self.name

    @property
    def multi_valued(self) -> bool:
        return self.type in ("tags", "text")

    @property
    def dense_width(self) -> int:
        """How many floats the field feeds to the network."""
        return self.size if self.type == "vector" else 2 * self.dense


class Head(BaseModel):
    """One thing that a model predicts: the main label, or an auxiliary one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = CLICK
    regression: bool = False
    after_click: bool = False  # it is predicted given a click, and multiplied by the click's chance
    weight: float = 1.0  # in the loss


class Schema(BaseModel):
    """All that a model reads and predicts. It is stored in the bundle, so serving encodes as training did."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    fields: tuple[Field, ...]
    user_id: str = "user_id"  # the fields of these names take the user's and the item's id
    item_id: str = "item_id"
    history_length: int = 0
    history_fields: tuple[str, ...] = ()
    history_events: tuple[str, ...] = (CLICK,)  # the model reads a separate history for each of these types
    session_gap: int = 0  # milliseconds between two entries that start a new session; 0 if the model reads none
    counters: int = 0  # how many a candidate has: none, or its own and one for each of `counter_fields`
    counter_fields: tuple[str, ...] = ()  # item fields, and auxiliary labels with a prefix
    user_counters: tuple[str, ...] = ()  # the event types counted for each user: any impression, then the main label
    affinity_fields: tuple[str, ...] = ()  # the item fields by whose values a user's events are counted too
    click_rate: float = 0.0  # fitted: what the counters' rates are smoothed towards
    heads: tuple[Head, ...] = (Head(),)  # the main head comes first

    def side(self, side: Side) -> tuple[Field, ...]:
        """The fields of one side."""
        return tuple(field for field in self.fields if field.side == side)

    @cached_property
    def per_request(self) -> tuple[Field, ...]:
        """The fields that all of a request's candidates share."""
        return self.side("user") + self.side("context")

    @cached_property
    def per_candidate(self) -> tuple[Field, ...]:
        """The fields that each candidate has its own value for."""
        return self.side("item") + self.side("candidate")

    @cached_property
    def per_history_entry(self) -> tuple[Field, ...]:
        """The item fields that the model reads of each item in a user's history."""
        return tuple(field for field in self.side("item") if field.name in self.history_fields)

    @cached_property
    def per_affinity(self) -> tuple[Field, ...]:
        """The item fields that `affinity_fields` names."""
        return tuple(field for field in self.side("item") if field.name in self.affinity_fields)

    @cached_property
    def sequences(self) -> dict[str, str]:
        """The event type of each history, by the prefix of its inputs' names: "history", "history1" and so on."""
        events = self.history_events if self.history_length else ()
        return {f"history{k or ''}": event for k, event in enumerate(events)}

    @property
    def reserved_rows(self) -> int:
        """How many rows of the embedding table come before the vocabulary's."""
        return 1 + 2 * len(self.fields)

    def unknown_row(self, field: Field) -> int:
        """The row of the field's default embedding for values that are not in the vocabulary."""
        return 1 + 2 * self.fields.index(field)

    def missing_row(self, field: Field) -> int:
        """The row of the field's embedding for an absent value."""
        return self.unknown_row(field) + 1
