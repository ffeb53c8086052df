"""Each model's progress in the hourly loop. The trainer writes it to the model registry, and workers report it."""

from typing import Literal, get_args

import msgspec

from rankd.registry.versions import ModelRegistry

Outcome = Literal["published", "rejected", "set_aside", "empty", "caught_up", "failed"]
OUTCOMES = get_args(Outcome)
_FILE = "training.json"


class TrainingStatus(msgspec.Struct):
    """The result of a model's latest training period, and running totals over all its periods."""

    outcome: str  # one of OUTCOMES
    reason: str
    at: int  # when this was written
    learned_until: int | None
    periods: dict[str, int]  # the number of periods so far, by outcome
    events: dict[str, int]  # the number of events so far, by the outcome of their attribution
    gaps: int  # how often the store dropped journal entries before they were drained
    calibration: float | None = None  # the live version's mean score over the mean label, on the latest gate rows


def write_training_status(models: ModelRegistry, name: str, status: TrainingStatus) -> None:
    models.write_metadata(f"{name}/{_FILE}", msgspec.json.encode(status))


def read_training_status(models: ModelRegistry) -> dict[str, TrainingStatus]:
    """Return the status of every model that has one, including a model that has no version yet."""
    names = sorted(path.parent.name for path in models.root.glob(f"*/{_FILE}"))
    return {name: status for name in names if (status := models.read_metadata(f"{name}/{_FILE}", TrainingStatus))}
