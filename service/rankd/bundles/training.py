"""How the hourly loop stands with each model. The trainer leaves it in the models store, and workers report it."""

from pathlib import Path

import msgspec

from rankd.durable import replacing

OUTCOMES = "published", "rejected", "set_aside", "empty", "caught_up", "failed"
_FILE = "training.json"


class Training(msgspec.Struct):
    outcome: str  # of the last period
    reason: str
    at: int
    learned_until: int | None
    periods: dict[str, int]  # so far, by outcome
    events: dict[str, int]  # the same
    gaps: int  # in the journal


def write_training(models: Path, name: str, training: Training) -> None:
    (models / name).mkdir(parents=True, exist_ok=True)
    with replacing(models / name / _FILE) as draft:
        draft.write_bytes(msgspec.json.encode(training))


def read_training(models: Path) -> dict[str, Training]:
    found = {}
    for path in sorted(models.glob(f"*/{_FILE}")):
        try:
            found[path.parent.name] = msgspec.json.decode(path.read_bytes(), type=Training)
        except (OSError, ValueError):  # half copied, say; it must not take the other metrics with it
            continue
    return found
