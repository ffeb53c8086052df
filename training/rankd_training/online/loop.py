"""The hourly loop, one period at a time: check the rows, learn them, and judge the result."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from pydantic import BaseModel

from rankd.bundles.manifest import FileFit
from rankd.features.schema import Schema
from rankd_training.evaluate.metrics import losses
from rankd_training.fit.states import restore_trainer, trainer_state
from rankd_training.fit.trainer import Diverged, Trainer
from rankd_training.io.columns import Index
from rankd_training.models.network import NetworkConfig
from rankd_training.online.gate import (
    FEWEST_CLICKS,
    Boundary,
    GateEvidence,
    Scores,
    Verdict,
    can_tell,
    hold_out,
    judge,
    rate_is_absurd,
)
from rankd_training.online.model_snapshot import ModelSnapshot
from rankd_training.online.two_stages import LateLabels, learn_late, learn_period, split_stages
from rankd_training.samples.dataset import Samples
from rankd_training.samples.statistics import fit_schema, keep_numbers

_SETTLING_PERIODS, _SETTLED_GAIN = 12, 0.002
_LASTING, _LASTING_OUTAGE = 3, 24  # periods set aside before a shift, or rows of nearly one label, become normal
_ROLLBACKS = 2  # in a row; after them the live model may simply be better, and learning must go on to catch it
_STALE_RATE = 3  # how far off the rate that counters are smoothed towards may get; a change shifts their features
_CALIBRATION_INERTIA = 500  # clicks


class Period(NamedTuple):
    samples: Samples
    new: Index
    carried: Index  # the gate's groups of the period before
    late: Sequence[LateLabels] = ()
    unseen_from: Boundary | None = None  # set if the live model has learned the rows before this


class CandidateSink(Protocol):
    """Where candidates go."""

    def live(self, samples: Samples, groups: Index) -> Scores | None: ...

    def candidate(self, trainer: Trainer, period: Period, gate: Index) -> Scores: ...


class InMemoryCandidates:
    def __init__(self, model: ModelSnapshot | None = None) -> None:
        self.model = self._candidate = model

    def live(self, samples: Samples, groups: Index) -> Scores | None:
        return self.model.heads(samples, groups) if self.model else None

    def candidate(self, trainer: Trainer, period: Period, gate: Index) -> Scores:
        self._candidate = ModelSnapshot(trainer)
        return self._candidate.heads(period.samples, gate)

    def accept(self) -> None:
        self.model = self._candidate


class LoopState(BaseModel):
    """What the loop remembers besides the model."""

    warming: bool = True
    rows: int = 0  # learned so far
    losses: list[float] = []  # of each warm-up period before it was learned, over that of guessing its click rate
    numbers: dict[str, list[float]] = {}  # a sample of each bucketed field's values, until its edges freeze
    normal_rate: float | None = None
    normal_rows: float = 0  # that it stands for
    drawn: bool = False  # the negatives
    set_aside: int = 0  # periods in a row
    rejected: int = 0  # the same
    late: dict[str, tuple[float, int, int]] = {}  # by label: the last sound rate, its rows, and parts set aside since
    carry: bool = False  # the last period's gate rows are still to be learned
    gate_from: Boundary | None = None  # where they begin
    file_fit: FileFit | None = None
    refit: bool = False  # it does not descend from the live model, and has not replaced it yet
    doubt: str | None = None  # why a refit may be published only on the evidence of gate rows
    evidence: GateEvidence = GateEvidence()  # since enough last spoke against it


class OnlineLoop:
    def __init__(self, schema: Schema, config: NetworkConfig, *, two_stages: bool = True, gate: bool = True) -> None:
        self.schema, self.config, self.standing = schema, config, LoopState()
        self.trainer: Trainer | None = None
        self.live_calibration: float | None = None  # on the last gate rows that could tell
        self.gate: Index = np.zeros(0, np.intp)  # the last period's gate groups
        self.could_tell = False  # whether those had enough clicks
        self._two_stages, self._gate = two_stages, gate

    @classmethod
    def after_fit(cls, trainer: Trainer, latest: Index) -> Self:
        """The fit to files takes the place of the warm-up, and its `latest` groups set the normal click rate."""
        loop, samples = cls(trainer.schema, trainer.config), trainer.samples
        labels, drawn = samples.labels[samples.rows_of(latest)], bool(samples.column("drawn").any())
        loop.trainer = trainer
        loop.standing = LoopState(
            warming=False, rows=len(samples.rows), normal_rate=_rate(labels), normal_rows=len(labels), drawn=drawn
        )
        return loop

    def step(self, period: Period, release: CandidateSink, advance: Callable[[int], None] = lambda _: None) -> Verdict:
        samples, standing = period.samples, self.standing
        carried = period.carried if standing.carry else period.carried[:0]
        refusal = self._check(samples, period.new) if len(period.new) else Verdict("empty", "nothing was shown")
        new = period.new[:0] if refusal else period.new
        held, boundary = np.zeros(len(new), bool), None
        if self._gate and len(new):
            held, boundary = hold_out(samples, new, period.unseen_from, widen=standing.refit)
        gate, groups = new[held], np.concatenate([carried, new[~held]])
        self.gate, self.could_tell, standing.carry, standing.gate_from = gate, False, False, boundary
        late = [part for part in map(self._check_late, period.late) if part.labels]
        if refusal and not len(groups) and not (late and self.trainer):
            return refusal
        before = trainer_state(self.trainer) if self.trainer else None, standing.model_copy(deep=True)
        try:
            trainer = self._learn(samples, groups, advance) if len(groups) else self.trainer
            assert trainer is not None
            if not len(groups):
                trainer.use(samples)
            for part in late:
                learn_late(trainer, part, _CALIBRATION_INERTIA)
            if refusal:
                return refusal
            labels = samples.targets[samples.rows_of(gate), 0]
            self.could_tell = can_tell(samples.heads[0], labels)
            if self.could_tell:
                trainer.calibrate(gate, trainer.logits(gate), _CALIBRATION_INERTIA)
            live = release.live(samples, gate)
            if live is not None and self.could_tell and labels.sum() > 0:
                self.live_calibration = float(np.nansum(live[:, 0]) / labels.sum())
            verdict = judge(samples, gate, candidate := release.candidate(trainer, period, gate), live)
            if standing.doubt and live is not None and verdict.outcome == "published":
                if not (evidence := standing.evidence.adding(samples, gate, candidate, live)).clears:
                    standing.evidence = evidence if evidence.clicks < FEWEST_CLICKS else GateEvidence()
                    standing.carry = bool(len(gate))
                    return Verdict("rejected", f"{standing.doubt}, and the live traffic has not cleared it yet")
                standing.doubt = None
        except Diverged:
            verdict = Verdict("rejected", "training gave NaN")
        if verdict.outcome == "rejected" and (standing.rejected < _ROLLBACKS or "NaN" in verdict.reason):
            self.trainer, self.standing = restore_trainer(before[0]) if before[0] else None, before[1]
        else:
            standing.carry = bool(len(gate))
        self.standing.rejected = self.standing.rejected + 1 if verdict.outcome == "rejected" else 0
        return verdict

    def _check(self, samples: Samples, groups: Index) -> Verdict | None:
        standing, rows = self.standing, samples.rows_of(groups)
        labels, drawn = samples.labels[rows], bool(samples.column("drawn")[rows].any())
        normal = None if standing.drawn and not drawn else standing.normal_rate
        if normal is None and (main := samples.targets[rows, 0]).min() == main.max():
            return Verdict("set_aside", f"all {len(labels)} rows have the label {main[0]:g}")
        if normal is not None and not (samples.heads[0].regression and normal > 0.9 and labels.all()):  # as ratings are
            lost_impressions = not standing.drawn and (drawn or labels.all())
            if lost_impressions or rate_is_absurd(labels, normal, standing.normal_rows):
                standing.set_aside += 1
                outage = not drawn and not normal / 20 < labels.mean() < 1 - (1 - normal) / 20
                if standing.set_aside <= (_LASTING_OUTAGE if outage else _LASTING) or labels.min() == labels.max():
                    rates = f"its click rate is {labels.mean():.4f}, and the normal one {normal:.4f}"
                    return Verdict("set_aside", "clicks came without impressions" if drawn > standing.drawn else rates)
                normal = None
        remembered = 0 if normal is None else min(standing.normal_rows, max(4 * len(labels), 200 / normal))
        standing.normal_rows = remembered + len(labels)
        share = len(labels) / standing.normal_rows
        standing.normal_rate = share * _rate(labels) + (1 - share) * (normal or 0)
        standing.drawn, standing.set_aside = drawn, 0
        return None

    def _check_late(self, part: LateLabels) -> LateLabels:
        """Without the labels whose rate is absurd, as when their events have stopped. The gate never sees them."""
        sound, names = [], [head.name for head in part.samples.heads]
        for name in part.labels if len(part.groups) else ():
            labels = part.samples.targets[part.samples.rows_of(part.groups), names.index(name)]
            labels = (labels[~np.isnan(labels)] != 0).astype(np.float32)
            normal, rows, aside = self.standing.late.get(name, (0, 0, 0))
            if (
                rows
                and rate_is_absurd(labels, normal, rows)
                and aside < (_LASTING if labels.any() else _LASTING_OUTAGE)
            ):
                self.standing.late[name] = normal, rows, aside + 1
            elif len(labels):
                self.standing.late[name] = _rate(labels), len(labels), 0
                sound.append(name)
        return part._replace(labels=sound)

    def _learn(self, samples: Samples, groups: Index, advance: Callable[[int], None]) -> Trainer:
        standing, trainer = self.standing, self.trainer
        schema = trainer.schema if trainer else fit_schema(self.schema, samples, groups)
        schema = keep_numbers(schema, samples, groups, standing.numbers, refit=standing.warming)
        if (rate := standing.normal_rate) and not rate / _STALE_RATE < schema.click_rate < rate * _STALE_RATE:
            schema = schema.model_copy(update={"click_rate": rate})
        standing.rows += int(samples.sizes[groups].sum())
        if trainer and standing.warming:
            trainer.use(samples)
            main, labels = schema.heads[0], samples.targets[samples.rows_of(groups), 0]
            guess = np.full(len(labels), labels.mean() if main.regression else standing.normal_rate)
            own, plain = (losses(main, labels, scores).mean() for scores in (trainer.scores(groups), guess))
            standing.losses.append(float(own / plain) if plain else 1.0)
        trainer = self.trainer = trainer or Trainer(schema, self.config)
        trainer.schema = schema
        trainer.use(samples)
        learn_period(trainer, groups, advance, warming=standing.warming)
        if standing.warming and _settled(standing.losses):
            standing.warming, standing.losses = False, []
            if self._two_stages:
                split_stages(trainer)
        return trainer


def _rate(labels: Scores) -> float:
    return float((labels.sum() + 0.5) / (len(labels) + 1))


def _settled(losses: list[float]) -> bool:
    """The later half of the last periods was no better than the earlier half."""
    if len(losses) < _SETTLING_PERIODS:
        return False
    earlier, later = np.median(np.reshape(losses[-_SETTLING_PERIODS:], (2, -1)), axis=1)
    return bool(later > earlier - _SETTLED_GAIN)
