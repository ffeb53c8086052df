"""What the hourly loop remembers from one period to the next, besides the model's weights."""

from pydantic import BaseModel

from rankd.bundles.manifest import FileFit
from rankd_training.online.gate import GateEvidence, HoldoutStart


class LoopState(BaseModel):
    """The loop's memory for one model. Checkpoints store it under these field names."""

    # Warm-up: a model that starts from nothing trains in one stage until its loss stops falling.
    warming: bool = True
    rows: int = 0  # how many rows the model has learned
    losses: list[float] = []  # each warm-up period's loss before it was learned, over that of guessing the click rate
    numbers: dict[str, list[float]] = {}  # a sample of each bucketed field's values, until its edges freeze

    # What normal traffic looks like, for label_checks.py, and how many periods in a row have gone wrong.
    normal_rate: float | None = None  # the usual click rate
    normal_rows: float = 0  # how many rows that rate was estimated from
    drawn: bool = False  # whether the last period had only clicks, so that its negatives were sampled
    set_aside: int = 0  # how many periods in a row were set aside
    rejected: int = 0  # how many candidates in a row were rejected
    # For each late label: its last normal rate, the rows behind that rate, and how often it was set aside since.
    late: dict[str, tuple[float, int, int]] = {}

    # The rows that were held out for the gate are learned with the next period.
    carry: bool = False  # whether the last period left such rows
    gate_from: HoldoutStart | None = None  # where they begin

    # Where the model came from.
    file_fit: FileFit | None = None  # the fit to files that it started from
    refit: bool = False  # whether it does not descend from the live model, and has not replaced it yet
    doubt: str | None = None  # why the gate for files rejected this refit, which live traffic must now clear
    evidence: GateEvidence = GateEvidence()  # what live traffic has shown since it last went against this refit
