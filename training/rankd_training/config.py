"""rankd.toml."""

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
    model_validator,
)
from pydantic import Field as Constraint

from rankd.clock import DAY, HOUR, MINUTE
from rankd.errors import RankdError, suggest
from rankd.features.counters import LABEL
from rankd.features.formula import Formula
from rankd.features.schema import CLICK, HASHED, MAX_HISTORY, Field, FieldType, Head, Side
from rankd.registry.folder import check_model_name
from rankd.registry.versions import default_model
from rankd.settings import read_toml
from rankd.store.event_types import IMPRESSION, EventTypes
from rankd.store.history import NOT_KEPT

if TYPE_CHECKING:
    from rankd_training.models.network import NetworkConfig

_UNITS = {"ms": 1, "s": 1000, "m": MINUTE, "h": HOUR, "d": DAY}


def parse_duration(text: object) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) *(ms|s|m|h|d)", str(text).strip())):
        raise ValueError('expected a duration such as "30s", "5m", "1h" or "7d"')
    return round(float(match[1]) * _UNITS[match[2]])


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError('expected an encoding such as "latin-1"') from None
    return name


def _event_type(name: str) -> str:
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,63}", name) or name in NOT_KEPT:
        raise ValueError('expected an event type such as "add_to_cart": lower case, and not "impression" or "identify"')
    return name


Duration = Annotated[int, BeforeValidator(parse_duration)]
EventType = Annotated[str, AfterValidator(_event_type)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class DataConfig(_Strict):
    events: str | None = None
    items: str | None = None
    users: str | None = None
    history: str | None = None
    validation: str | None = None
    test: str | None = None
    label: str | None = None
    clicks_only: bool = False
    label_delay: Duration | None = None
    label_window: Duration = 30 * MINUTE
    threshold: FiniteFloat | None = None
    shown: str | None = None
    clicked: str | None = None
    event_type: str | None = None
    impression: str | None = None
    click: str = CLICK
    columns: dict[Literal["events", "items", "users", "history"], tuple[str, ...]] = {}
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    position: str | None = None
    weight: str | None = None
    user_id: str = "user_id"
    item_id: str = "item_id"
    users_id: str | None = None
    items_id: str | None = None
    timestamp: str = "timestamp"
    request_id: str = "request_id"

    @model_validator(mode="before")
    @classmethod
    def _shape_is_whole(cls, values: Any) -> Any:
        needs = {"clicked": "shown", "impression": "event_type", "click": "event_type", "threshold": "label"}
        if "event_type" in values:  # the threshold is then for the events' values
            del needs["threshold"]
        if values.get("clicks_only") is True:
            for key in (key for key in ("label", "shown", "impression") if key in values):
                raise ValueError(
                    f'"clicks_only" says that every row is a click, and "{key}" that some are not; keep one'
                )
        for key in (key for key, needed in needs.items() if key in values and needed not in values):
            raise ValueError(f'"{key}" needs "{needs[key]}"')
        if "shown" in values and "event_type" in values:
            raise ValueError('give either "shown" or "event_type"')
        if str(values.get("impression", "")).strip().lower() == str(values.get("click", CLICK)).strip().lower():
            raise ValueError('"impression" and "click" must be different types')
        for names in values["columns"].values() if isinstance(values.get("columns"), dict) else ():
            if isinstance(names, list) and len(set(map(str, names))) < len(names):
                raise ValueError("columns has a name twice")
        return {"label": "clicked"} | values if "shown" in values or "impression" in values else values

    @property
    def delay(self) -> int:
        return self.label_delay if self.label_delay is not None else MINUTE if self.label else 0


class FeatureConfig(_Strict):
    type: FieldType
    share: str | None = None
    separator: Annotated[str, Constraint(min_length=1)] | None = None
    max_values: Annotated[int, Constraint(ge=1, le=1024)] = 64
    buckets: Annotated[int, Constraint(ge=2, le=1024)] = 32
    dense: bool = False

    @model_validator(mode="after")
    def _options_suit_the_type(self) -> Self:
        suits = {"share": HASHED, "separator": ("tags", "vector"), "dense": ("number",)}
        suits |= {"max_values": ("tags", "text"), "buckets": ("number", "time")}
        for option in sorted(self.model_fields_set - {"type"}):
            if self.type not in suits[option]:
                raise ValueError(f'"{option}" is for fields of type {" or ".join(suits[option])}')
        return self


class HistoryConfig(_Strict):
    length: Annotated[int, Constraint(ge=0, le=MAX_HISTORY)] = 50
    fields: Annotated[tuple[str, ...], Constraint(min_length=1)] | None = None
    events: Annotated[tuple[EventType, ...], Constraint(min_length=1, max_length=8)] = (CLICK,)


class LabelConfig(_Strict):
    column: str | None = None
    type: Literal["binary", "regression"] = "binary"
    window: Duration | None = None
    delay: Duration | None = None
    after: Literal["click"] | None = None
    weight: Annotated[float, Constraint(gt=0, allow_inf_nan=False)] = 1


class NegativesConfig(_Strict):
    count: Annotated[int, Constraint(ge=1, le=100)] = 4


class CountersConfig(_Strict):
    enabled: bool = True
    fields: tuple[str, ...] = ()


class RetrainConfig(_Strict):
    keep_versions: Annotated[int, Constraint(ge=1)] = 24
    keep_journal: Duration = 30 * DAY


class _Sides(_Strict):
    user: dict[str, Any] = {}
    context: dict[str, Any] = {}
    item: dict[str, Any] = {}
    candidate: dict[str, Any] = {}


class _Sections(_Strict):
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
    def __init__(self, path: Path, text: str | None = None, *, models: bool = True) -> None:
        """With `text`, as if the file held that. Reading its `models` imports torch, which takes seconds."""
        self.path = path
        raw = read_toml(path, text)
        sections = self._section(_Sections, raw, "")
        self.data = self._section(DataConfig, sections.data, "data")
        self.history = self._section(HistoryConfig, sections.history, "history")
        self._read_labels(sections.labels)
        self.negatives = self._section(NegativesConfig, sections.negatives, "negatives")
        self.counters = self._section(CountersConfig, sections.counters, "counters")
        self.retrain = self._section(RetrainConfig, sections.retrain, "retrain")
        sides = self._section(_Sides, sections.features, "features")
        self.fields = tuple(
            self._field(side, name, spec) for side in get_args(Side) for name, spec in getattr(sides, side).items()
        )
        specs = (sections.models or {"main": {}}) if models else {}
        self.models = {name: self._model(name, spec) for name, spec in specs.items()}
        self._check()

    def error(self, message: str) -> RankdError:
        return RankdError(f"{self.path}: {message}")

    def model_name(self, name: str | None) -> str:
        if (found := name or default_model(list(self.models))) in self.models:
            return found
        raise self.error(f'there is no model "{name or "main"}"; choose with --model: {", ".join(self.models)}.')

    def _section[Section: BaseModel](self, model: type[Section], values: Any, where: str) -> Section:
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
        """`labels` are the further ones, with every default filled in. The main one's section can only set its type."""
        data, main = self.data, Head()
        self.labels: dict[str, LabelConfig] = {}
        for name, values in sections.items():
            label = self._section(LabelConfig, values, f"labels.{name}")
            if name == CLICK or (label.column or name) == data.label:
                if label.model_fields_set - {"type", "column"}:
                    raise self.error(f"labels.{name} is the main label, whose window and delay are set under [data].")
                main = Head(name=name, regression=label.type == "regression")
                continue
            window = data.label_window if label.window is None else label.window
            delay = label.delay if label.delay is not None else data.delay if label.window is None else window
            self.labels[name] = label.model_copy(
                update={"column": label.column or name, "window": window, "delay": delay}
            )
        if main.regression and (chained := [name for name, label in self.labels.items() if label.after]):
            raise self.error(f"labels.{chained[0]}.after needs a click's chance, and the main label is a regression.")
        self.heads: tuple[Head, ...] = (
            main,
            *(
                Head(
                    name=name, regression=label.type == "regression", after_click=bool(label.after), weight=label.weight
                )
                for name, label in self.labels.items()
            ),
        )
        self.windows = {name: label.window or 0 for name, label in self.labels.items()}

    def counted(self) -> tuple[str, ...]:
        """What has a counter besides an item's clicks: some fields, and each further label."""
        return (*self.counters.fields, *(LABEL + name for name in self.labels)) if self.counters.enabled else ()

    def late_windows(self) -> dict[int, list[str]]:
        """The labels that close after the main one, by their window."""
        late = {window for window in self.windows.values() if window > self.data.label_window}
        return {window: [name for name in self.windows if self.windows[name] == window] for window in sorted(late)}

    def event_columns(self) -> dict[str, str]:
        """The column of each further label and of each further history."""
        columns = {name: name for name in self.history.events if name != CLICK}
        return columns | {name: label.column or name for name, label in self.labels.items()}

    def event_types(self) -> EventTypes:
        """What the events' types mean, in files and over HTTP alike."""
        data = self.data
        columns = self.event_columns().items() if data.event_type else ()
        return EventTypes(
            impression=(data.impression or IMPRESSION).strip().lower(),
            click=data.click.strip().lower(),
            labels={type: name for name, column in columns if (type := column.strip().lower()) != name},
            threshold=None if self.heads[0].regression else data.threshold,
        )

    def _field(self, side: Side, name: str, spec: Any) -> Field:
        spec = spec if isinstance(spec, dict) else {"type": spec}
        return Field(name=name, side=side, **self._section(FeatureConfig, spec, f"features.{side}.{name}").model_dump())

    def _model(self, name: str, spec: dict[str, Any]) -> NetworkConfig:
        from rankd_training.models import network_of

        try:
            check_model_name(name)
        except RankdError as error:
            raise self.error(str(error)) from None
        kind, folder = str(spec.get("type", "fibinet")), str(self.path.parent.resolve())
        if ":" in kind and folder not in sys.path:
            sys.path.append(folder)
        try:
            network = network_of(kind)
        except RankdError as error:
            raise self.error(f'models.{name}.type is "{kind}"; {error}') from None
        settings = self._section(network.Config, spec | {"type": kind}, f"models.{name}")
        try:
            Formula(settings.score, [head.name for head in self.heads])
        except ValueError as error:
            raise self.error(f"models.{name}.score: {error}") from None
        return settings

    def _check(self) -> None:
        data, sides = self.data, {(field.side, field.name) for field in self.fields}
        for field in self.fields:
            where = f"features.{field.side}.{field.name}"
            if field.name in (data.label, data.clicked, data.position, data.weight, *self.event_columns().values()):
                raise self.error(f"{where} is a label, position or weight column, which cannot be a feature.")
            if field.share and not any(other.name == field.share and not other.share for other in self.fields):
                raise self.error(f'{where} shares with "{field.share}", which is not a feature with values of its own.')
            if field.side == "candidate" and data.events and not data.label:
                raise self.error(f"{where}: drawn negatives have no candidate features; set data.label or remove it.")
            if (other := {"context": "user", "candidate": "item"}.get(field.side), field.name) in sides:
                raise self.error(f"{where} is also under features.{other}; keep one.")
            if field.name == (data.item_id if field.side in ("user", "context") else data.user_id):
                raise self.error(f"{where} is an id of the other side; move it there.")
            if field.name in (data.user_id, data.item_id) and field.type != "category":
                raise self.error(f'{where} is an id, so its type is "category".')
        usable = [f.name for f in self.fields if f.side == "item" and f.type not in ("time", "vector") and not f.dense]
        for name in self.history.fields or ():
            if name not in usable:
                raise self.error(f'history.fields has "{name}"; expected an item field of: {", ".join(usable)}.')
        usable = [f.name for f in self.fields if f.side == "item" and f.type == "category" and f.name != data.item_id]
        for name in self.counters.fields:
            if name not in usable:
                raise self.error(
                    f'counters.fields has "{name}"; expected a category under [features.item], not the id.'
                )
