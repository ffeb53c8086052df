"""`rankd models`: the versions in the models store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from rankd.cli.options import Json, ModelName, OptionalConfig
from rankd.cli.output import print_json, print_quality, print_table
from rankd.errors import RankdError

if TYPE_CHECKING:
    from rankd.registry.versions import ModelRegistry

app = Typer(help="The published versions, and which of them answer.", no_args_is_help=True)


def _store(config: Path | None, *, may_be_empty: bool = False) -> ModelRegistry:
    from rankd.registry.remote import open_registry
    from rankd.settings import read_settings

    store = open_registry(read_settings(config).models, project=config.parent if config else Path())
    if not may_be_empty:
        store.require_models()
    return store


def _target(config: Path | None, words: list[str] | None, model: str | None) -> tuple[ModelRegistry, str, str | None]:
    """From `[MODEL] [VERSION]`."""
    store, words = _store(config), list(words or [])
    if len(words) > 1 or (words and words[0] in store.names()):
        model = words.pop(0)
    return store, store.resolve(model), " ".join(words) or None


@app.command("list")
def list_versions(model: ModelName = None, json: Json = False, config: OptionalConfig = None) -> None:
    """Every version, oldest first."""
    store = _store(config, may_be_empty=True)
    rows = [row for name in ([store.resolve(model)] if model else store.names()) for row in store.summaries(name)]
    if json:
        print_json(rows)
    elif not rows:
        print(f"{store.root} holds no model.")
    else:
        columns = "model", "version", "type", "precision", "auc"
        table = ([*map(row.get, columns), _state(row)] for row in rows)
        print_table([*columns[:-1], "test AUC", "state"], table)


def _state(row: dict[str, Any]) -> str:
    return ", ".join(state for state in ("live", "pinned", "withdrawn", "broken") if row[state])


@app.command()
def show(
    words: Annotated[list[str] | None, Argument(metavar="[MODEL] [VERSION]")] = None,
    model: ModelName = None,
    json: Json = False,
    config: OptionalConfig = None,
) -> None:
    """A version's features, settings and test results; by default the live one's."""
    from rankd.bundles.manifest import read_manifest

    store, name, version = _target(config, words, model)
    version = version or store.current(name)
    manifest = read_manifest(store.path(name, version))
    if json:
        return print_json({"model": name, "version": version, **manifest.model_dump(mode="json")})
    print(f"{name} {version}: {manifest.type}, served in {manifest.precision}")
    print(", ".join(f"{key} = {value}" for key, value in manifest.settings.items() if value is not None))
    history = manifest.features.history_fields
    rows = (
        [f.side, f.name, f.type, "yes" * (f.side == "item" and f.name in history)] for f in manifest.features.fields
    )
    print_table(["side", "feature", "type", "in history"], rows)
    print_quality(manifest.metrics, manifest.probabilities)


@app.command()
def pin(
    words: Annotated[list[str] | None, Argument(metavar="[MODEL] [VERSION]")] = None,
    model: ModelName = None,
    config: OptionalConfig = None,
) -> None:
    """Serve this version, by default the live one, whatever is published later."""
    store, name, version = _target(config, words, model)
    version = version or store.current(name)
    store.pin(name, version)
    print(f"Pinned {name} to {version}.")


@app.command()
def rollback(
    name: Annotated[str | None, Argument(metavar="[MODEL]")] = None,
    model: ModelName = None,
    config: OptionalConfig = None,
) -> None:
    """Pin the version before the live one, on every worker and replica, and withdraw those after it."""
    store = _store(config)
    version = store.roll_back(name := store.resolve(name or model))
    print(f"Pinned {name} to {version}. It stays live until `rankd models unpin {name}`.")


@app.command()
def split(
    shares: Annotated[list[str] | None, Argument(metavar="[MODEL=SHARE]...")] = None,
    off: Annotated[bool, Option("--off", help="Send all to the default model again.")] = False,
    json: Json = False,
    config: OptionalConfig = None,
) -> None:
    """Share users among models, as in `main=90 din=10`. It shows the shares, and each model's click rate since."""
    from msgspec import to_builtins

    from rankd.clock import read_clock
    from rankd.registry.traffic_split import read_split, read_tally, write_split
    from rankd.settings import read_settings

    store = _store(config)
    if shares or off:
        try:
            pairs = {name: float(share.removesuffix("%")) for name, share in (text.split("=") for text in shares or ())}
        except ValueError:
            raise RankdError("A share is written as MODEL=NUMBER, as in `main=90 din=10`.") from None
        write_split(store, {} if off else pairs, read_clock(read_settings(config).clock)())
    found, rates = read_split(store).shares, to_builtins(read_tally(store).rates())
    if json:
        return print_json({"split": found, "click_rates": rates})
    rows = (
        [
            name,
            found.get(name),
            *map(rates.get(name, {}).get, ("shown", "clicks", "rate")),
            "{:.4f} to {:.4f}".format(*rates[name]["interval"]) if name in rates else None,
        ]
        for name in store.names()
    )
    print_table(["model", "share", "shown", "clicks", "click rate", "95% interval"], rows)


@app.command()
def unpin(
    name: Annotated[str | None, Argument(metavar="[MODEL]")] = None,
    model: ModelName = None,
    config: OptionalConfig = None,
) -> None:
    """Serve the newest version again, but none that was rolled back."""
    store = _store(config)
    store.unpin(name := store.resolve(name or model))
    print(f"{name} follows its newest version that was not rolled back, which is {store.current(name)}.")


@app.command()
def prune(
    keep: Annotated[int, Option(min=1, help="How many of each model's newest versions to keep.")] = 5,
    model: ModelName = None,
    json: Json = False,
    config: OptionalConfig = None,
) -> None:
    """Remove old versions, never the live or the pinned one."""
    store = _store(config)
    removed = {name: store.prune(name, keep) for name in ([store.resolve(model)] if model else store.names())}
    if json:
        return print_json({"removed": removed})
    print(f"Removed {sum(map(len, removed.values()))} versions.")
