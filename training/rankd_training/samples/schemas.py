"""A model's schema, before anything is fitted."""

from collections.abc import Collection

from rankd.features.schema import HASHED, Schema
from rankd_training.config import Config

JOURNAL_ROLES = "user", "item", "time"


def model_schema(
    config: Config, name: str | None, roles: Collection[str] = JOURNAL_ROLES, **overrides: object
) -> Schema:
    """The configured fields; and the history and the counters, where the events have the roles that they need.

    Without a model's name there is no history.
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
    lacks = {role: f'the events have no column "{column}"' for role, column in columns.items() if role not in roles}
    schema: dict[str, object] = {"fields": config.fields, "user_id": data.user_id, "item_id": data.item_id}
    schema["heads"] = config.heads
    lack = lacks.get("item") or lacks.get("time")
    if lack and config.counters.enabled and config.counters.model_fields_set:
        raise config.error(f"counters are on, but {lack}.")
    if config.counters.enabled and not lack:
        schema |= {"counters": 1 + len(config.counted()), "counter_fields": config.counted()}
    if name:
        _check_centres(config, name)
    return Schema.model_validate(schema | (_history(config, name, list(lacks.values())) if name else {}) | overrides)


def _check_centres(config: Config, name: str) -> None:
    settings, id = config.models[name], config.data.item_id
    items = [f.name for f in config.fields if f.side == "item" and f.type in HASHED]
    if settings.res_embedding and (id not in items or not settings.dim):
        raise config.error(f'models.{name}.res_embedding needs an embedding of the item feature "{id}".')
    for field in (field for field in settings.res_embedding if field not in items or field == id):
        others = ", ".join(other for other in items if other != id) or "(there is none)"
        raise config.error(f'models.{name}.res_embedding has "{field}"; expected an item field of: {others}.')


def _history(config: Config, name: str, lacks: list[str]) -> dict[str, object]:
    history, wanted = config.history, config.models[name].needs_history()
    items = [f.name for f in config.fields if f.side == "item" and f.type in HASHED]
    fields = history.fields or ([config.data.item_id] if config.data.item_id in items else items)
    lacks += ["history.length is 0"] * (not history.length) + ["no item feature describes its entries"] * (not fields)
    if lacks and (wanted or (wanted is None and history.model_fields_set and history.length)):
        raise config.error(f"models.{name} is to read a history, but {lacks[0]}.")
    if lacks or wanted is False:
        return {}
    centres = config.models[name].res_embedding if config.data.item_id in fields else ()
    return {
        "history_length": history.length,
        "history_fields": tuple(dict.fromkeys([*fields, *centres])),
        "history_events": tuple(dict.fromkeys(history.events)),
        "session_gap": config.models[name].session_gap(),
    }
