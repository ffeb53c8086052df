"""Deriving a model's schema from the config, before `statistics` fits anything to the data."""

from collections.abc import Collection, Sequence

from rankd.features.schema import HASHED_TYPES, Field, Schema
from rankd_training.config import Config

JOURNAL_ROLES = "user", "item", "time"  # the journal's events always have these


def model_schema(
    config: Config,
    name: str | None,
    roles: Collection[str] = JOURNAL_ROLES,
    *,
    fields: Sequence[Field] | None = None,
    without: Collection[str] = (),
) -> Schema:
    """Return the schema of the model `name`, for events that have these `roles` (see `EventTable`).

    It has the configured fields, or else `fields`. It has counters and a history if the events have the roles that
    those need; if the config asks for them and the events do not, that is an error. Without a model's name there is no
    history. The model's own `without` is left out, and so are the live features that this `without` names.
    """
    data = config.data
    left_out = set(config.models[name].without if name else ())
    fields = [field for field in fields or config.fields if field.name not in left_out]
    without = left_out.difference(field.name for field in config.fields).union(without)
    if not any(field.side in ("item", "candidate") and not field.dense for field in fields):
        raise config.error(
            "candidates can only be told apart by a feature under [features.item] or [features.candidate]."
        )
    if "time" not in roles and (timed := [field.name for field in fields if field.type == "time"]):
        raise config.error(f'the age of "{timed[0]}" needs the time of each event; name its column in data.timestamp.')
    columns = {"user": data.user_id, "item": data.item_id, "time": data.timestamp}
    for role, column in columns.items():
        if role not in roles and any(field.name == column for field in fields):
            raise config.error(f'the events have no column "{column}", which is a feature.')
    obstacles = {role: f'the events have no column "{column}"' for role, column in columns.items() if role not in roles}
    schema: dict[str, object] = {
        "fields": fields,
        "user_id": data.user_id,
        "item_id": data.item_id,
        "heads": config.heads,
    }
    item_fields = [field for field in fields if field.side == "item"]
    if "counters" not in without:
        schema |= _counter_settings(config, left_out, obstacles.get("item") or obstacles.get("time"))
    if "counters" not in without and "user-counters" not in without:
        schema |= _user_counter_settings(config, item_fields, list(obstacles.values()))
    if name:
        hashed = [field.name for field in item_fields if field.type in HASHED_TYPES]
        _check_res_embedding(config, name, hashed)
        if "history" not in without:
            schema |= _history_settings(config, name, hashed, list(obstacles.values()))
        elif config.models[name].needs_history():
            raise config.error(f"models.{name} cannot do without its history.")
    return Schema.model_validate(schema)


def _counter_settings(config: Config, left_out: Collection[str], obstacle: str | None) -> dict[str, object]:
    """Return the schema's settings for counters. `obstacle` says why the events cannot be counted, if they cannot."""
    if obstacle and config.counters.enabled and config.counters.model_fields_set - {"user"}:
        raise config.error(f"counters are on, but {obstacle}.")
    if obstacle or not config.counters.enabled:
        return {}
    counted = [name for name in config.counted() if name not in left_out]
    return {"counters": 1 + len(counted), "counter_fields": counted}


def _user_counter_settings(config: Config, item_fields: list[Field], obstacles: list[str]) -> dict[str, object]:
    """Return the schema's settings for the user's own counters. Each category and tags field gets an affinity."""
    counted = config.counted_for_users()
    if counted and obstacles and "user" in config.counters.model_fields_set:
        raise config.error(f"counters.user is on, but {obstacles[0]}.")
    if obstacles or not counted:
        return {}
    names = [field.name for field in item_fields if field.type in ("category", "tags")]
    return {"user_counters": counted, "affinity_fields": [name for name in names if name != config.data.item_id]}


def _check_res_embedding(config: Config, name: str, item_fields: list[str]) -> None:
    """Refuse a `res_embedding` unless the item's id is embedded, and the fields that it names are other item fields."""
    settings = config.models[name]
    item_id = config.data.item_id
    if settings.res_embedding and (item_id not in item_fields or not settings.dim):
        raise config.error(f'models.{name}.res_embedding needs an embedding of the item feature "{item_id}".')
    others = [field for field in item_fields if field != item_id]
    for field in settings.res_embedding:
        if field not in others:
            choices = ", ".join(others) or "(there is none)"
            raise config.error(f'models.{name}.res_embedding has "{field}"; expected an item field of: {choices}.')


def _history_settings(config: Config, name: str, item_fields: list[str], obstacles: list[str]) -> dict[str, object]:
    """Return the schema's settings for the history. `obstacles` say why the events cannot give one, if they cannot."""
    history = config.history
    settings = config.models[name]
    item_id = config.data.item_id
    has_id = any(field.side == "item" and field.name == item_id for field in config.fields)
    chosen = history.fields or ([item_id] if has_id else item_fields)
    fields = [field for field in chosen if field not in settings.without]
    if not history.length:
        obstacles.append("history.length is 0")
    if not fields:
        obstacles.append("no item feature describes its entries")
    needed = settings.needs_history()  # None means that the model reads a history if there is one
    asked_for = needed is None and history.model_fields_set and history.length
    if obstacles and (needed or asked_for):
        raise config.error(f"models.{name} is to read a history, but {obstacles[0]}.")
    if obstacles or needed is False:
        return {}
    res_embedding = settings.res_embedding if item_id in fields else ()
    return {
        "history_length": history.length,
        "history_fields": tuple(dict.fromkeys([*fields, *res_embedding])),
        "history_events": tuple(dict.fromkeys(history.events)),
        "session_gap": settings.session_gap(),
    }
