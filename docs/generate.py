"""Write the reference pages that come from the code. Run it as `python docs/generate.py`.

The text comes from the docstrings under the fields of the config and the settings, and from the commands' help. The
docstrings are read from the source with `ast`, so that importing rankd does not pay for them.
"""

import ast
import inspect
import json
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
from typer.main import get_command

from rankd.cli.main import app
from rankd.clock import DAY, HOUR, MINUTE
from rankd.settings import LOCATIONS, Settings
from rankd_training import config
from rankd_training.models import NETWORKS
from rankd_training.models.network import NetworkConfig

NOTICE = "<!-- docs/generate.py writes this page from the code. Edit the code, and run the script again. -->"

# Each section of rankd.toml, with its class and the page that explains it.
SECTIONS = {
    "[data]": (config.DataConfig, "[Preparing your data](data.md#shapes-of-logs)"),
    "[features.SIDE]": (config.FeatureSides, "[Sides](data.md#sides)"),
    "Options of a feature": (config.FeatureConfig, "[Feature types](data.md#feature-types)"),
    "[history]": (config.HistoryConfig, "[Histories](store.md#histories)"),
    "[counters]": (config.CountersConfig, "[Counters](store.md#counters)"),
    "[labels.NAME]": (config.LabelConfig, "[Several labels](labels.md)"),
    "[negatives]": (config.NegativesConfig, "[Clicks alone](data.md#clicks-alone)"),
    "[retrain]": (config.RetrainConfig, "[The hourly loop](journal.md)"),
}
KINDS = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "`true` or `false`",
    "array": "list",
    "object": "table",
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Setting(NamedTuple):
    """One row of a table of settings."""

    name: str
    takes: str
    default: str
    description: str


@cache
def field_docstrings(file: str) -> dict[tuple[str, str], str]:
    """Return the docstrings under a source file's fields, by the class's qualified name and the field's name."""
    found = {}

    def visit(body: list[ast.stmt], owners: tuple[str, ...]) -> None:
        for statement, following in zip(body, [*body[1:], None], strict=True):
            match statement, following:
                case ast.ClassDef(), _:
                    visit(statement.body, (*owners, statement.name))
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[".".join(owners), name] = one_line(text)

    visit(ast.parse(Path(file).read_text(encoding="utf-8")).body, ())
    return found


def describe(model: type[BaseModel], name: str) -> str:
    """Return a field's docstring, or "" if it has none. A subclass that only changes a default inherits the text."""
    for owner in model.__mro__:
        if name in getattr(owner, "model_fields", ()):
            docstrings = field_docstrings(inspect.getfile(owner))
            if text := docstrings.get((owner.__qualname__, name)):
                return text
    return ""


def takes(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    """Say in a few words which values a field's JSON schema allows."""
    if "$ref" in schema:
        return takes(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return " or ".join(takes(option, definitions) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(map(literal, schema.get("enum") or [schema["const"]]))
    bounds = " and ".join(f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if key in schema)
    return f"{schema.get('format') or KINDS[schema['type']]} {bounds}".strip()


def literal(value: Any) -> str:
    """Write a value as TOML does. A value that is not set, or is empty, gives an empty cell."""
    return "" if value in (None, "", (), {}) else f"`{json.dumps(value, default=str)}`"


def duration(milliseconds: int) -> str:
    units = {"d": DAY, "h": HOUR, "m": MINUTE, "s": 1000, "ms": 1}
    return next(f"{milliseconds // size}{unit}" for unit, size in units.items() if milliseconds % size == 0)


@cache
def settings_of(model: type[BaseModel]) -> dict[str, Setting]:
    schema = model.model_json_schema()
    found = {}
    for name, field in model.model_fields.items():
        allowed = takes(schema["properties"][name], schema.get("$defs", {}))
        if field.is_required():
            default = "required"
        else:
            default = literal(duration(field.default) if allowed == "duration" and field.default else field.default)
        found[name] = Setting(name, allowed, default, describe(model, name))
    return found


def one_line(text: str) -> str:
    return " ".join(text.split())


def codes(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def settings_table(settings: list[Setting], first_header: str = "Key") -> str:
    rows = [[f"`{setting.name}`", setting.takes, setting.default, setting.description] for setting in settings]
    return table([first_header, "Takes", "Default", "Description"], rows)


def model_tables() -> tuple[str, str]:
    """Return a table of the settings that every model type has, and a table of the others.

    Types that have the same setting share a row, which gives the commonest default and then the exceptions.
    """
    uses: dict[Setting, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for kind, network in NETWORKS.items():
        for setting in settings_of(network.Config).values():
            default = literal(config.DEFAULT_MODEL_TYPE) if setting.name == "type" else setting.default
            uses[setting._replace(default="")][default].append(kind)
    base = [setting._replace(default="") for setting in settings_of(NetworkConfig).values()]
    common, others = [], []
    for setting in dict.fromkeys([*base, *uses]):
        by_default = uses[setting]
        usual, *rarer = sorted(by_default, key=lambda default: -len(by_default[default]))
        exceptions = [f"{default or 'not set'} for {codes(by_default[default])}" for default in rarer]
        defaults = "; ".join([usual or "not set", *exceptions]) if rarer else usual
        if setting in base:
            common.append(setting._replace(default=defaults))
        else:
            kinds = [kind for kind in NETWORKS if any(kind in group for group in by_default.values())]
            others.append([f"`{setting.name}`", codes(kinds), setting.takes, defaults, setting.description])
    return settings_table(common), table(["Key", "Model types", "Takes", "Default", "Description"], others)


def config_page() -> list[str]:
    parts = [
        "# Config reference: rankd.toml",
        "This page lists every key of `rankd.toml`. [Preparing your data](data.md) shows a whole config and how\n"
        "`rankd init` writes one. Paths are relative to the config's folder, and an unknown key is an error. A\n"
        'duration is text such as `"30s"`, `"5m"`, `"1h"` or `"7d"`.',
    ]
    for heading, (section, link) in SECTIONS.items():
        introduction = f"{one_line(section.__doc__)} See {link}."
        parts += [f"## {heading}", introduction, settings_table(list(settings_of(section).values()))]
    common, others = model_tables()
    return [
        *parts,
        "## [storage]",
        "This section says where the project's data is. `RANKD_STORE`, `RANKD_MODELS` and `RANKD_STATE` override it.\n"
        "See [Locations](operations.md#locations).",
        settings_table([settings_of(Settings)[name] for name in LOCATIONS]),
        "## [models.NAME]",
        "Each such section is a model to train and serve. The model called `main`, or the only model, answers the\n"
        "requests that name none. See [Models](models.md#networks) for what each type computes.",
        "### Settings of every type",
        common,
        "### Settings of some types",
        others,
    ]


def settings_page() -> list[str]:
    variables = [setting._replace(name=f"RANKD_{name.upper()}") for name, setting in settings_of(Settings).items()]
    return [
        "# Settings reference: environment variables",
        one_line(Settings.__doc__),
        "The three locations can also be given under `[storage]` in the config; see\n"
        "[Locations](operations.md#locations). [Deployment](deployment.md) explains the keys, the queues and the\n"
        "time-outs. Write a value without the quotes that the table shows.",
        settings_table(variables, "Variable"),
    ]


def commands(group: Any = None, prefix: str = "rankd") -> dict[str, Any]:
    """Return every command that can be run, by its full name, such as "rankd models pin"."""
    found = {}
    for word, command in (group or get_command(app)).commands.items():
        name = f"{prefix} {word}"
        found |= commands(command, name) if hasattr(command, "commands") else {name: command}
    return found


def parameter_row(parameter: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        usage = parameter.metavar
    else:
        value = "" if parameter.is_flag else parameter.metavar or "|".join(parameter.type_descriptor.choices)
        usage = f"{', '.join(parameter.opts)} {value}".strip()
    default = "required" if parameter.required else f"`{parameter.default}`" if parameter.default else ""
    return [f"`{usage}`", default, parameter.help or ""]


def commands_page() -> list[str]:
    overview, sections = [], []
    for name, command in commands().items():
        paragraphs = [one_line(paragraph) for paragraph in command.help.split("\n\n")]
        overview.append([f"[`{name}`](#{name.replace(' ', '-')})", paragraphs[0]])
        options = table(["Argument or option", "Default", "Description"], list(map(parameter_row, command.params)))
        sections += [f"## {name}", " ".join(paragraphs), options]
    return [
        "# Command reference",
        "`rankd COMMAND --help` prints the same text as this page, and `rankd --version` prints the version. Progress\n"
        "goes to standard error. `--config` [locates the project](operations.md#locations) from any folder. `serve`,\n"
        "`status` and `models` work without a config, and without the `train` extra.",
        table(["Command", "What it does"], overview),
        *sections,
    ]


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    found = {"config.md": config_page(), "settings.md": settings_page(), "commands.md": commands_page()}
    return {name: "\n\n".join([NOTICE, *parts]) + "\n" for name, parts in found.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
