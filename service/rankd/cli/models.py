"""The `rankd models` commands, which list, pin, roll back, split and prune the versions in the model registry."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from rankd.cli.options import Json, ModelFilter, ModelName, OptionalConfig
from rankd.cli.output import print_json, print_quality, print_table
from rankd.errors import RankdError

if TYPE_CHECKING:
    from rankd.registry.versions import ModelRegistry

app = Typer(help="List the published versions, and choose which are served.", no_args_is_help=True)

ModelArgument = Annotated[
    str | None, Argument(metavar="[MODEL]", help='The model. The default is "main", or the only model.')
]
ModelAndVersion = Annotated[
    list[str] | None,
    Argument(
        metavar="[MODEL] [VERSION]",
        help='The model and its version. The defaults are "main", or the only model, and the live version.',
    ),
]


def _open(config: Path | None, *, may_be_empty: bool = False) -> ModelRegistry:
    from rankd.registry.remote import open_registry
    from rankd.settings import read_settings

    registry = open_registry(read_settings(config).models, project=config.parent if config else Path())
    if not may_be_empty:
        registry.require_models()
    return registry


def _names(registry: ModelRegistry, model: str | None) -> list[str]:
    return [registry.resolve(model)] if model else registry.names()


def _find_version(config: Path | None, words: list[str] | None, model: str | None) -> tuple[ModelRegistry, str, str]:
    """Resolve the arguments `[MODEL] [VERSION]`. A single word is a model's name if there is such a model."""
    registry = _open(config)
    words = list(words or [])
    if len(words) > 1 or (words and words[0] in registry.names()):
        model = words.pop(0)
    name = registry.resolve(model)
    return registry, name, " ".join(words) or registry.current(name)


@app.command("list")
def list_versions(model: ModelFilter = None, json: Json = False, config: OptionalConfig = None) -> None:
    """List every version with its test AUC and state, oldest first."""
    registry = _open(config, may_be_empty=True)
    rows = [row for name in _names(registry, model) for row in registry.summaries(name)]
    if json:
        print_json(rows)
    elif not rows:
        print(f"{registry.root} holds no model.")
    else:
        columns = "model", "version", "type", "precision", "auc"
        table = ([*map(row.get, columns), _state(row)] for row in rows)
        print_table([*columns[:-1], "test AUC", "state"], table)


def _state(row: dict[str, Any]) -> str:
    return ", ".join(state for state in ("live", "pinned", "withdrawn", "broken") if row[state])


@app.command()
def show(
    words: ModelAndVersion = None,
    model: ModelName = None,
    json: Json = False,
    config: OptionalConfig = None,
) -> None:
    """Show a version's features, settings and test results."""
    from rankd.bundles.manifest import read_manifest

    registry, name, version = _find_version(config, words, model)
    manifest = read_manifest(registry.path(name, version))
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
    words: ModelAndVersion = None,
    model: ModelName = None,
    config: OptionalConfig = None,
) -> None:
    """Serve one version, whatever is published later.

    Pinning a withdrawn version undoes its rollback.
    """
    registry, name, version = _find_version(config, words, model)
    registry.pin(name, version)
    print(f"Pinned {name} to {version}.")


@app.command()
def rollback(
    name: ModelArgument = None,
    model: ModelName = None,
    config: OptionalConfig = None,
) -> None:
    """Go back to the version before the live one.

    The latest earlier version that is neither damaged nor withdrawn is pinned on every worker and replica, and all
    later versions are withdrawn. New versions are served again after `rankd models unpin`.
    """
    registry = _open(config)
    name = registry.resolve(name or model)
    version = registry.roll_back(name)
    print(f"Pinned {name} to {version}. It stays live until `rankd models unpin {name}`.")


@app.command()
def split(
    shares: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL=SHARE]...", help="Each model's share of the users, as in main=90 din=10."),
    ] = None,
    off: Annotated[bool, Option("--off", help="End the split, and send every user to the default model.")] = False,
    json: Json = False,
    config: OptionalConfig = None,
) -> None:
    """Split the users among models, for an A/B test.

    The command prints the shares, and each model's click rate since the split last changed. Without arguments, it
    changes nothing.
    """
    from msgspec import to_builtins

    from rankd.clock import read_clock
    from rankd.registry.traffic_split import read_split, read_tally, write_split
    from rankd.settings import read_settings

    registry = _open(config)
    if shares or off:
        try:
            pairs = {name: float(share.removesuffix("%")) for name, share in (text.split("=") for text in shares or ())}
        except ValueError:
            raise RankdError("A share is written as MODEL=NUMBER, as in `main=90 din=10`.") from None
        write_split(registry, {} if off else pairs, read_clock(read_settings(config).clock)())
    current = read_split(registry).shares
    rates = to_builtins(read_tally(registry).rates())
    if json:
        return print_json({"split": current, "click_rates": rates})
    rows = []
    for name in registry.names():
        rate = rates.get(name, {})
        interval = "{:.4f} to {:.4f}".format(*rate["interval"]) if rate else None
        rows.append([name, current.get(name), rate.get("shown"), rate.get("clicks"), rate.get("rate"), interval])
    print_table(["model", "share", "shown", "clicks", "click rate", "95% interval"], rows)


@app.command()
def unpin(
    name: ModelArgument = None,
    model: ModelName = None,
    config: OptionalConfig = None,
) -> None:
    """Serve the newest version that was not rolled back."""
    registry = _open(config)
    name = registry.resolve(name or model)
    registry.unpin(name)
    print(f"{name} follows its newest version that was not rolled back, which is {registry.current(name)}.")


@app.command()
def prune(
    keep: Annotated[int, Option(min=1, metavar="N", help="How many of each model's newest versions to keep.")] = 5,
    model: ModelFilter = None,
    json: Json = False,
    config: OptionalConfig = None,
) -> None:
    """Remove old versions.

    The live version, the pinned one, and the one that `unpin` would serve are always kept.
    """
    registry = _open(config)
    removed = {name: registry.prune(name, keep) for name in _names(registry, model)}
    if json:
        return print_json({"removed": removed})
    print(f"Removed {sum(map(len, removed.values()))} versions.")
