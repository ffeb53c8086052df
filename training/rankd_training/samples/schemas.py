"""Deriving a model's schema from the config, before `statistics` fits anything to the data."""

from collections.abc import Collection

from rankd.features.schema import HASHED_TYPES, Schema
from rankd_training.config import Config

JOURNAL_ROLES = "user", "item", "time"  # the journal's events always have these


def model_schema(
    config: Config, name: str | None, roles: Collection[str] = JOURNAL_ROLES, **overrides: object
) -> Schema:
    """Return the schema of the model `name`, for events that have these `roles` (see `EventTable`).

    It has the configured fields. It has counters and a history if the events have the roles that those need; if the
    config asks for them and the events do not, that is an error. Without a model's name there is no history.
    """
    data = config.data
    if not any(field.side in ("item", "candidate") and not field.dense for field in config.fields):
        raise config.error(
            "candidates can only be told apart by a feature under [features.item] or [features.candidate]."
        )
    if "time" not in roles and (timed := [field.name for field in config.fields if field.type == "time"]):
        raise config.error(f'the age of "{timed[0]}" needs the time of each event; name its column in data.timestamp.')
    columns = {"user": data.user_id, "item": data.item_id, "time": data.timestamp}
    for role, column in columns.items():
        if role not in roles and any(field.name == column for field in config.fields):
            raise config.error(f'the events have no column "{column}", which is a feature.')
    obstacles = {role: f'the events have no column "{column}"' for role, column in columns.items() if role not in roles}
    schema: dict[str, object] = {
        "fields": config.fields,
        "user_id": data.user_id,
        "item_id": data.item_id,
        "heads": config.heads,
    }
    schema |= _counter_settings(config, obstacles.get("item") or obstacles.get("time"))
    if name:
        _check_res_embedding(config, name)
        schema |= _history_settings(config, name, list(obstacles.values()))
    return Schema.model_validate(schema | overrides)


def _counter_settings(config: Config, obstacle: str | None) -> dict[str, object]:
    """Return the schema's settings for counters. `obstacle` says why the events cannot be counted, if they cannot."""
    if obstacle and config.counters.enabled and config.counters.model_fields_set:
        raise config.error(f"counters are on, but {obstacle}.")
    if obstacle or not config.counters.enabled:
        return {}
    return {"counters": 1 + len(config.counted()), "counter_fields": config.counted()}


def _hashed_item_fields(config: Config) -> list[str]:
    return [field.name for field in config.fields if field.side == "item" and field.type in HASHED_TYPES]


def _check_res_embedding(config: Config, name: str) -> None:
    """Refuse a `res_embedding` unless the item's id is embedded, and the fields that it names are other item fields."""
    settings = config.models[name]
    item_id = config.data.item_id
    item_fields = _hashed_item_fields(config)
    if settings.res_embedding and (item_id not in item_fields or not settings.dim):
        raise config.error(f'models.{name}.res_embedding needs an embedding of the item feature "{item_id}".')
    others = [field for field in item_fields if field != item_id]
    for field in settings.res_embedding:
        if field not in others:
            choices = ", ".join(others) or "(there is none)"
            raise config.error(f'models.{name}.res_embedding has "{field}"; expected an item field of: {choices}.')


def _history_settings(config: Config, name: str, obstacles: list[str]) -> dict[str, object]:
    """Return the schema's settings for the history. `obstacles` say why the events cannot give one, if they cannot."""
    history = config.history
    settings = config.models[name]
    item_id = config.data.item_id
    item_fields = _hashed_item_fields(config)
    fields = history.fields or ([item_id] if item_id in item_fields else item_fields)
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
