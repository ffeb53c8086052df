"""Reading and checking rankd.toml.

The docstrings of the sections and of their fields are the config reference: docs/generate.py copies them into
docs/config.md.
"""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FiniteFloat,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic import Field as Constraint

from rankd.clock import DAY, HOUR, MINUTE
from rankd.errors import RankdError, suggest
from rankd.features.counters import LABEL_PREFIX
from rankd.features.formula import Formula
from rankd.features.schema import CLICK, HASHED_TYPES, IMPRESSION, MAX_HISTORY, Field, FieldType, Head, Side
from rankd.registry.folder import check_model_name
from rankd.registry.versions import default_model
from rankd.settings import read_toml
from rankd.store.event_types import IDENTIFY, EventTypes

if TYPE_CHECKING:
    from rankd_training.models.network import NetworkConfig

DEFAULT_MODEL_TYPE = "fibinet"
LIVE_FEATURES = "counters", "user-counters", "history"  # a model can do without these, as without a field
_MILLISECONDS = {"ms": 1, "s": 1000, "m": MINUTE, "h": HOUR, "d": DAY}


def parse_duration(text: object) -> int:
    """Convert a duration such as "30m" to milliseconds."""
    if not (match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) *(ms|s|m|h|d)", str(text).strip())):
        raise ValueError('expected a duration such as "30s", "5m", "1h" or "7d"')
    return round(float(match[1]) * _MILLISECONDS[match[2]])


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError('expected an encoding such as "latin-1"') from None
    return name


def _check_event_type(name: str) -> str:
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,63}", name) or name in (IMPRESSION, IDENTIFY):
        raise ValueError('expected an event type such as "add_to_cart": lower case, and not "impression" or "identify"')
    return name


Duration = Annotated[int, BeforeValidator(parse_duration), WithJsonSchema({"type": "string", "format": "duration"})]
EventType = Annotated[str, AfterValidator(_check_event_type)]


class _Section(BaseModel):
    """A section of the file. It refuses unknown keys, so that a misspelt one is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class DataConfig(_Section):
    """This section names the data files, and says which columns hold the label, the ids and the time."""

    events: str | None = None
    """The log to train on: a file, a folder or a glob. It usually has one row for each shown item."""
    items: str | None = None
    """A file with one row for each item. With an `updated_at` column it may have one row for each version of an item,
    and a version is known from that time on."""
    users: str | None = None
    """A file with one row for each user. It may have an `updated_at` column, as `items` may."""
    history: str | None = None
    """A file of earlier clicks, with a user, an item and a time. They fill the histories and are not trained on."""
    validation: str | None = None
    """A file of validation rows. Without it, a tenth of the events is held out: the latest rows that are not test
    rows, or random ones if the events have no time. The rows of a request stay together."""
    test: str | None = None
    """A file of test rows. Without it, a tenth of the events is held out: the latest rows, or random ones if the events
    have no time. The rows of a request stay together."""
    label: str | None = None
    """The column of the main label. It holds 0/1, true/false or yes/no; or a number, for a regression or with
    `threshold`."""
    clicks_only: bool = False
    """Declares that every row is a click, so that rankd draws negatives. It cannot be combined with `label`, `shown` or
    `impression`. Adding it does not cause a refit."""
    label_delay: Duration | None = None
    """How long after its row a click in a file enters histories and counters. The default is one minute, or no delay if
    there is no label."""
    label_window: Duration = 30 * MINUTE
    """The attribution window: how long a shown item waits for its click. `retrain` and `replay` learn a row only once
    its window has closed."""
    threshold: FiniteFloat | None = None
    """A label of this value or more counts as a click. With `event_type`, it applies to a click's `value`."""
    shown: str | None = None
    """The column that lists the shown ids, in a log with one row for each request."""
    clicked: str | None = None
    """The column that lists the clicked ids. It needs `shown`."""
    event_type: str | None = None
    """The column that holds the event's type, in a log with one row for each event."""
    impression: str | None = None
    """The value of the `event_type` column that means that an item was shown. Without it, the clicks are the rows."""
    click: str = CLICK
    """The value of the `event_type` column that sets the main label."""
    columns: dict[Literal["events", "items", "users", "history"], tuple[str, ...]] = {}
    """The column names of files that have no header, as in `{ events = ["user_id", "item_id", "rating"] }`. Its keys
    are `events`, `items`, `users` and `history`."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """The encoding of the CSV files, such as `"latin-1"`. The default is UTF-8."""
    position: str | None = None
    """The column that holds the item's slot in the list. The model learns position bias as an additive term, which
    serving leaves out. In the hourly loop, the slots come from an impression's `positions`."""
    weight: str | None = None
    """The column that weighs each row in the loss, the calibration and the log loss. The AUCs are not weighted."""
    user_id: str = "user_id"
    """The column of the user's id. The default name is used if the events have such a column."""
    item_id: str = "item_id"
    """The column of the item's id. The default name is used if the events have such a column."""
    users_id: str | None = None
    """The column of the id in the `users` file, if it is named differently than in the events."""
    items_id: str | None = None
    """The column of the id in the `items` file, if it is named differently than in the events."""
    timestamp: str = "timestamp"
    """The column of the row's time. The default name is used if the events have such a column."""
    request_id: str = "request_id"
    """The column that groups the rows of one request. The default name is used if the events have such a column."""

    @model_validator(mode="before")
    @classmethod
    def _check_log_shape(cls, values: Any) -> Any:
        """Refuse keys that contradict each other, and name the label that lists or event types imply."""
        needs = {"clicked": "shown", "impression": "event_type", "click": "event_type", "threshold": "label"}
        if "event_type" in values:  # the threshold then applies to the events' values
            del needs["threshold"]
        for key in ("label", "shown", "impression"):
            if key in values and values.get("clicks_only") is True:
                raise ValueError(
                    f'"clicks_only" says that every row is a click, and "{key}" that some are not; keep one'
                )
        for key, needed in needs.items():
            if key in values and needed not in values:
                raise ValueError(f'"{key}" needs "{needed}"')
        if "shown" in values and "event_type" in values:
            raise ValueError('give either "shown" or "event_type"')
        if str(values.get("impression", "")).strip().lower() == str(values.get("click", CLICK)).strip().lower():
            raise ValueError('"impression" and "click" must be different types')
        if isinstance(values.get("columns"), dict):
            for names in values["columns"].values():
                if isinstance(names, list) and len(set(map(str, names))) < len(names):
                    raise ValueError("columns has a name twice")
        if "shown" in values or "impression" in values:
            return {"label": "clicked"} | values
        return values

    @property
    def delay(self) -> int:
        """`label_delay` in milliseconds, with its default filled in."""
        if self.label_delay is not None:
            return self.label_delay
        return MINUTE if self.label else 0


class FeatureConfig(_Section):
    """A feature is written as `column = "type"`, or as `column = { type = "…", … }` with these options."""

    type: FieldType
    """How the column's values are read and encoded."""
    share: str | None = None
    """The name of another feature, whose vocabulary and embeddings this one uses. It is for `category`, `tags` and
    `text`."""
    separator: Annotated[str, Constraint(min_length=1)] | None = None
    """The text between the values of `tags` or of a `vector`. By default, tags are split at `|`, `,` or `;`."""
    max_values: Annotated[int, Constraint(ge=1, le=1024)] = 64
    """How many values of `tags`, or words of a `text`, are read. The rest are ignored."""
    buckets: Annotated[int, Constraint(ge=2, le=1024)] = 32
    """The number of quantile buckets into which a `number` or a `time` is cut."""
    dense: bool = False
    """Feeds a `number` to the network as its quantile rank, in place of a bucket's embedding."""

    @model_validator(mode="after")
    def _check_options_suit_type(self) -> Self:
        suits = {
            "share": HASHED_TYPES,
            "separator": ("tags", "vector"),
            "dense": ("number",),
            "max_values": ("tags", "text"),
            "buckets": ("number", "time"),
        }
        for option in sorted(self.model_fields_set - {"type"}):
            if self.type not in suits[option]:
                raise ValueError(f'"{option}" is for fields of type {" or ".join(suits[option])}')
        return self


class HistoryConfig(_Section):
    """This section says how much of a user's past the models read. A history needs a user, an item and a time."""

    length: Annotated[int, Constraint(ge=0, le=MAX_HISTORY)] = 50
    """How many of the user's latest clicks a model reads. 0 turns the history off."""
    fields: Annotated[tuple[str, ...], Constraint(min_length=1)] | None = None
    """The item features that describe each entry of the history. The default is the item's id. Features of type `time`
    or `vector`, and dense numbers, cannot be used."""
    events: Annotated[tuple[EventType, ...], Constraint(min_length=1, max_length=8)] = (CLICK,)
    """The event types, at most 8, of which a model reads a sequence each."""


class LabelConfig(_Section):
    """Each such section adds an auxiliary label. `NAME` is the event type that sets the label, in lower case."""

    column: str | None = None
    """The label's column in the files. The default is `NAME`. An empty cell means that the label is not known, and the
    row still teaches the other labels."""
    type: Literal["binary", "regression"] = "binary"
    """`"regression"` learns a number by squared error. In the hourly loop, that number is the sum of the events'
    `value`, which is 1 for an event that has none."""
    window: Duration | None = None
    """The attribution window: how long a shown item waits for this event. The default is `data.label_window`."""
    delay: Duration | None = None
    """How long after its row an event in a file enters its user's history and its item's counter. The default is
    `window` if that is set, and otherwise `data.label_delay`."""
    after: Literal["click"] | None = None
    """Predicts the label as the probability of a click times the label given a click (ESMM). It is still learned and
    reported over all shown items."""
    weight: Annotated[float, Constraint(gt=0, allow_inf_nan=False)] = 1
    """The label's weight in the loss."""


class NegativesConfig(_Section):
    """This section controls negative sampling, which applies when every row is a click."""

    count: Annotated[int, Constraint(ge=1, le=100)] = 4
    """How many negatives are drawn for each click. They come from the items of the 5,000 clicks before it: half
    uniformly over those items, and half by popularity."""


class CountersConfig(_Section):
    """This section controls the live counters of impressions and clicks. They need an item and a time."""

    enabled: bool = True
    """Whether the models read each item's counters."""
    fields: tuple[str, ...] = ()
    """Item features of type `category` whose values get counters too, such as a section or a brand."""
    user: bool = True
    """Whether the models also read the user's own counters: their recent activity, how often they were shown each
    candidate and acted on it, and their affinity for its categories and tags. They need a user too."""


class RetrainConfig(_Section):
    """This section says how much the hourly loop keeps."""

    keep_versions: Annotated[int, Constraint(ge=1)] = 24
    """How many versions of each model are kept. Older ones are pruned, but never the live or the pinned one."""
    keep_journal: Duration = 30 * DAY
    """How long the journal's files are kept, which is how far back a refit can learn."""


class FeatureSides(_Section):
    """Features are listed by side, as in `[features.user]`. The side says where a feature's value comes from."""

    user: dict[str, Any] = {}
    """Features of the user. Serving reads them from the feature store, unless the request overrides them."""
    context: dict[str, Any] = {}
    """Features of the request, such as the device. Serving reads them from the request's `context`."""
    item: dict[str, Any] = {}
    """Features of the item. Serving reads them from the feature store, unless the request overrides them."""
    candidate: dict[str, Any] = {}
    """Features of one item in one request, such as a retrieval score. Serving reads them from
    `candidates[].features`."""


class _TopLevel(_Section):
    """The sections that the file may have. Each is then validated alone, so that an error can name it."""

    data: dict[str, Any] = {}
    features: dict[str, Any] = {}
    history: dict[str, Any] = {}
    labels: dict[EventType, dict[str, Any]] = {}
    negatives: dict[str, Any] = {}
    counters: dict[str, Any] = {}
    retrain: dict[str, Any] = {}
    models: dict[str, dict[str, Any]] = {}
    storage: dict[str, Any] = {}  # `rankd.settings` reads this section, since commands that never train need it too


class Config:
    """A project's rankd.toml, validated, with its defaults filled in."""

    def __init__(self, path: Path, text: str | None = None, *, models: bool = True) -> None:
        """Read the file at `path`, or `text` as if the file held it.

        `models=False` skips the [models] sections, because reading them imports torch, which takes seconds.
        """
        self.path = path
        raw = read_toml(path, text)
        sections = self._validate(_TopLevel, raw, "")
        self.data = self._validate(DataConfig, sections.data, "data")
        self.history = self._validate(HistoryConfig, sections.history, "history")
        self._read_labels(sections.labels)
        self.negatives = self._validate(NegativesConfig, sections.negatives, "negatives")
        self.counters = self._validate(CountersConfig, sections.counters, "counters")
        self.retrain = self._validate(RetrainConfig, sections.retrain, "retrain")
        sides = self._validate(FeatureSides, sections.features, "features")
        self.fields = tuple(
            self._read_feature(side, name, spec)
            for side in get_args(Side)
            for name, spec in getattr(sides, side).items()
        )
        specs = (sections.models or {"main": {}}) if models else {}
        self.models = {name: self._read_model(name, spec) for name, spec in specs.items()}
        self._check_features()
        self._check_item_fields()

    def error(self, message: str) -> RankdError:
        """Return an error that names this file, for the caller to raise."""
        return RankdError(f"{self.path}: {message}")

    def model_name(self, name: str | None) -> str:
        """Return `name` if such a model is configured, or the default model's name if `name` is None."""
        if (found := name or default_model(list(self.models))) in self.models:
            return found
        raise self.error(f'there is no model "{name or "main"}"; choose with --model: {", ".join(self.models)}.')

    def _validate[Section: BaseModel](self, model: type[Section], values: Any, where: str) -> Section:
        """Validate the section called `where`. An unknown key is reported first, since a typo causes other errors."""
        try:
            return model.model_validate(values)
        except ValidationError as errors:
            error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        if error["type"] == "extra_forbidden":
            key = str(error["loc"][0])
            raise self.error(f'{where or "the file"} has no setting "{key}"; {suggest(key, list(model.model_fields))}')
        place = ".".join(str(part) for part in (where, *error["loc"]) if part != "")
        message = error["msg"].removeprefix("Value error, ")
        value = "" if isinstance(error["input"], dict) else f" is {error['input']!r}"
        raise self.error(f"{place}{value}: {message[0].lower()}{message[1:]}.")

    def _read_labels(self, sections: dict[str, dict[str, Any]]) -> None:
        """Set `labels` to the auxiliary labels, `windows` to their attribution windows, and `heads` to all labels.

        A section for the main label can only set its type.
        """
        data = self.data
        main = Head()
        self.labels: dict[str, LabelConfig] = {}
        for name, values in sections.items():
            label = self._validate(LabelConfig, values, f"labels.{name}")
            if name == CLICK or (label.column or name) == data.label:
                if label.model_fields_set - {"type", "column"}:
                    raise self.error(f"labels.{name} is the main label, whose window and delay are set under [data].")
                main = Head(name=name, regression=label.type == "regression")
                continue
            window = data.label_window if label.window is None else label.window
            default_delay = data.delay if label.window is None else window
            delay = default_delay if label.delay is None else label.delay
            self.labels[name] = label.model_copy(
                update={"column": label.column or name, "window": window, "delay": delay}
            )
        if main.regression and (chained := [name for name, label in self.labels.items() if label.after]):
            raise self.error(f"labels.{chained[0]}.after needs a click's chance, and the main label is a regression.")
        auxiliary = (
            Head(name=name, regression=label.type == "regression", after_click=bool(label.after), weight=label.weight)
            for name, label in self.labels.items()
        )
        self.heads: tuple[Head, ...] = (main, *auxiliary)
        self.windows = {name: label.window or 0 for name, label in self.labels.items()}

    def counted(self) -> tuple[str, ...]:
        """Return the names of the counters besides each item's own: `counters.fields`, and each auxiliary label."""
        return (*self.counters.fields, *(LABEL_PREFIX + name for name in self.labels)) if self.counters.enabled else ()

    def counted_for_users(self) -> tuple[str, ...]:
        """Return the event types that each user has counters of. Impressions come first, unless clicks are the rows."""
        if not (self.counters.enabled and self.counters.user):
            return ()
        data = self.data
        # A file's column does not say when its event came. After a long delay, training would never see a fresh one.
        dated = not data.events or data.event_type
        labels = [name for name, label in self.labels.items() if dated or (label.delay or 0) <= data.delay]
        only_clicks = data.clicks_only or (data.events and not data.label)
        return (CLICK, *labels) if only_clicks else (IMPRESSION, CLICK, *labels)

    def late_windows(self) -> dict[int, list[str]]:
        """Return the labels whose attribution window is longer than the main label's, grouped by that window."""
        late = {window for window in self.windows.values() if window > self.data.label_window}
        return {window: [name for name in self.windows if self.windows[name] == window] for window in sorted(late)}

    def event_columns(self) -> dict[str, str]:
        """Return the files' column for each auxiliary label, and for each history other than that of clicks."""
        columns = {name: name for name in self.history.events if name != CLICK}
        return columns | {name: label.column or name for name, label in self.labels.items()}

    def event_types(self) -> EventTypes:
        """Return what each event type means. The same meanings hold in files and over HTTP."""
        data = self.data
        columns = self.event_columns().items() if data.event_type else ()
        return EventTypes(
            impression=(data.impression or IMPRESSION).strip().lower(),
            click=data.click.strip().lower(),
            labels={type: name for name, column in columns if (type := column.strip().lower()) != name},
            threshold=None if self.heads[0].regression else data.threshold,
        )

    def _read_feature(self, side: Side, name: str, spec: Any) -> Field:
        spec = spec if isinstance(spec, dict) else {"type": spec}
        options = self._validate(FeatureConfig, spec, f"features.{side}.{name}")
        return Field(name=name, side=side, **options.model_dump())

    def _read_model(self, name: str, spec: dict[str, Any]) -> NetworkConfig:
        from rankd_training.models import network_class

        try:
            check_model_name(name)
        except RankdError as error:
            raise self.error(str(error)) from None
        kind = str(spec.get("type", DEFAULT_MODEL_TYPE))
        folder = str(self.path.parent.resolve())
        if ":" in kind and folder not in sys.path:  # a user's own model may lie beside the config
            sys.path.append(folder)
        try:
            network = network_class(kind)
        except RankdError as error:
            raise self.error(f'models.{name}.type is "{kind}"; {error}') from None
        settings = self._validate(network.Config, spec | {"type": kind}, f"models.{name}")
        choices = [*(field.name for field in self.fields), *LIVE_FEATURES]
        if unknown := [feature for feature in settings.without if feature not in choices]:
            raise self.error(f'models.{name}.without has "{unknown[0]}"; {suggest(unknown[0], choices)}')
        try:
            Formula(settings.score, [head.name for head in self.heads])
        except ValueError as error:
            raise self.error(f"models.{name}.score: {error}") from None
        return settings

    def _check_features(self) -> None:
        """Refuse features that contradict [data] or each other."""
        data = self.data
        sides = {(field.side, field.name) for field in self.fields}
        for field in self.fields:
            where = f"features.{field.side}.{field.name}"
            if field.name in (data.label, data.clicked, data.position, data.weight, *self.event_columns().values()):
                raise self.error(f"{where} is a label, position or weight column, which cannot be a feature.")
            if field.share and not any(other.name == field.share and not other.share for other in self.fields):
                raise self.error(f'{where} shares with "{field.share}", which is not a feature with values of its own.')
            if field.side == "candidate" and data.events and not data.label:
                raise self.error(f"{where}: drawn negatives have no candidate features; set data.label or remove it.")
            stored_side = {"context": "user", "candidate": "item"}.get(field.side)
            if (stored_side, field.name) in sides:
                raise self.error(f"{where} is also under features.{stored_side}; keep one.")
            if field.name == (data.item_id if field.side in ("user", "context") else data.user_id):
                raise self.error(f"{where} is an id of the other side; move it there.")
            if field.name in (data.user_id, data.item_id) and field.type != "category":
                raise self.error(f'{where} is an id, so its type is "category".')

    def _check_item_fields(self) -> None:
        """Check that `history.fields` and `counters.fields` name item features of a suitable type."""
        items = [field for field in self.fields if field.side == "item"]
        usable = [field.name for field in items if field.type not in ("time", "vector") and not field.dense]
        for name in self.history.fields or ():
            if name not in usable:
                raise self.error(f'history.fields has "{name}"; expected an item field of: {", ".join(usable)}.')
        usable = [field.name for field in items if field.type == "category" and field.name != self.data.item_id]
        for name in self.counters.fields:
            if name not in usable:
                raise self.error(
                    f'counters.fields has "{name}"; expected a category under [features.item], not the id.'
                )
