"""Writing a proposal as a commented rankd.toml.

Names and values from the files are escaped, so that nothing in a file can become a setting.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, get_args

from rankd.features.schema import Side
from rankd_training.init.features import FeatureProposal

_SIDES = {
    "user": "Kept in the store, by `rankd load` or PUT /v1/users.",
    "context": "Sent with each request, in `context`.",
    "item": "Kept in the store, by `rankd load` or PUT /v1/items; a candidate can also bring its own.",
    "candidate": "Sent with each request, in `candidates[].features`.",
}


def config_text(data: list[str], proposals: Sequence[FeatureProposal], history: Sequence[str]) -> str:
    """Return the whole file, from the lines of `data_section`, the features and the history's fields."""
    lines = ["# Written by `rankd init`. Check its guesses, and then run `rankd train`.", "", *data]
    for side in get_args(Side):
        if features := _feature_lines(proposals, side):
            lines += ["", f"[features.{side}]  # {_SIDES[side]}", *features]
    if left_out := [_comment(f"  {_toml(name)}: {guess.why}.") for name, _, guess in proposals if not guess.spec]:
        lines += ["", "# Left out:", *left_out]
    if history:
        lines += ["", "[history]  # What describes each of a user's last 50 clicks.", _setting("fields", list(history))]
    lines += ["", "[models.main]  # `rankd compare --all` tries every type.", _setting("type", "duet"), ""]
    return "\n".join(lines)


def data_section(data: dict[str, Any], why: dict[str, str]) -> list[str]:
    """Return the lines of [data]. Each key in `why` gets a comment that says why its value was guessed."""
    settings = [_setting(key, value, f"guessed: {why[key]}" if key in why else "") for key, value in data.items()]
    return ["[data]", *settings]


def _feature_lines(proposals: Sequence[FeatureProposal], side: Side) -> list[str]:
    """Return a line for each of a side's features. One that has only a type is written as `name = "type"`."""
    lines = []
    for name, its_side, (spec, why) in proposals:
        if its_side == side and spec:
            lines.append(_setting(name, spec if len(spec) > 1 else spec["type"], why))
    return lines


def _setting(key: str, value: Any, why: str = "") -> str:
    line = f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"
    return f"{line}  {_comment(why)}" if why else line


def _toml(value: Any) -> str:
    """Spell a value in TOML. Apart from tables that is JSON, except that TOML needs the character DEL escaped."""
    if isinstance(value, dict):
        return "{ " + ", ".join(_setting(key, entry) for key, entry in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comment(text: str) -> str:
    """Make a comment of one line. A line break in the text would turn the rest of it into a setting."""
    return "# " + re.sub(r"[\x00-\x1f\x7f]", " ", text)
