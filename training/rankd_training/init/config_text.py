"""A commented rankd.toml. Names and values from the files stay text."""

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


def value_of(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(setting(key, entry) for key, entry in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comment(text: str) -> str:
    return "# " + re.sub(r"[\x00-\x1f\x7f]", " ", text)


def setting(key: str, value: Any, why: str = "") -> str:
    line = f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else value_of(key)} = {value_of(value)}"
    return f"{line}  {_comment(why)}" if why else line


def data_section(data: dict[str, Any], why: dict[str, str]) -> list[str]:
    return [
        "[data]",
        *(setting(key, value, f"guessed: {why[key]}" if key in why else "") for key, value in data.items()),
    ]


def config_text(data: list[str], proposals: Sequence[FeatureProposal], history: Sequence[str]) -> str:
    lines = ["# Written by `rankd init`. Check its guesses, and then run `rankd train`.", "", *data]
    for side in get_args(Side):
        if own := [(name, *guess) for name, found, guess in proposals if found == side and guess.spec]:
            lines += ["", f"[features.{side}]  # {_SIDES[side]}"]
            lines += [
                setting(name, spec if len(spec or {}) > 1 else (spec or {})["type"], why) for name, spec, why in own
            ]
    if left := [_comment(f"  {value_of(name)}: {guess.why}.") for name, _, guess in proposals if not guess.spec]:
        lines += ["", "# Left out:", *left]
    if history:
        lines += ["", "[history]  # What describes each of a user's last 50 clicks.", setting("fields", list(history))]
    return "\n".join(
        [*lines, "", "[models.main]  # `rankd compare --all` tries every type.", setting("type", "duet"), ""]
    )
