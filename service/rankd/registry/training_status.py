"""How the hourly loop stands with each model. The trainer leaves it in the models store, and workers report it."""

from typing import Literal, get_args

import msgspec

from rankd.registry.versions import ModelRegistry

Outcome = Literal["published", "rejected", "set_aside", "empty", "caught_up", "failed"]
OUTCOMES = get_args(Outcome)
_FILE = "training.json"


class TrainingStatus(msgspec.Struct):
    outcome: str  # of the last period
    reason: str
    at: int
    learned_until: int | None
    periods: dict[str, int]  # so far, by outcome
    events: dict[str, int]  # the same
    gaps: int  # in the journal
    calibration: float | None = None  # the live version's mean score over mean label, on the latest gate rows


def write_training(models: ModelRegistry, name: str, training: TrainingStatus) -> None:
    models.write_note(f"{name}/{_FILE}", msgspec.json.encode(training))


def read_training(models: ModelRegistry) -> dict[str, TrainingStatus]:
    names = sorted(path.parent.name for path in models.root.glob(f"*/{_FILE}"))
    return {name: found for name in names if (found := models.read_note(f"{name}/{_FILE}", TrainingStatus))}
