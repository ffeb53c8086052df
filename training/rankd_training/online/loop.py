"""The loop's fit and gate steps for one period, in memory. `retrain`, `train` and `replay` all run this code.

Nothing here knows of a store, a journal or a registry. The gate's rules are in `gate.py`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from rankd.features.schema import Schema
from rankd_training.evaluate.metrics import losses
from rankd_training.fit.states import Arrays, restore_trainer, trainer_state
from rankd_training.fit.trainer import Diverged, Trainer
from rankd_training.io.columns import Index
from rankd_training.models.network import NetworkConfig
from rankd_training.online.gate import (
    DIVERGED,
    HoldoutStart,
    Scores,
    Verdict,
    enough_to_judge,
    hold_out,
    judge,
    refuse_doubted_refit,
)
from rankd_training.online.label_checks import check_period, smoothed_rate, without_anomalous_labels
from rankd_training.online.loop_state import LoopState
from rankd_training.online.two_stages import LateLabels, learn_late_labels, learn_period, split_stages
from rankd_training.samples.dataset import Samples
from rankd_training.samples.statistics import fit_schema, update_schema

_WARM_UP_PERIODS = 12  # warm-up ends when the later half of so many periods is no better than the earlier half
_WARM_UP_GAIN = 0.002  # a smaller fall in relative loss counts as no better
_CALIBRATION_INERTIA = 500  # the present calibration counts for about this many clicks

# After so many rejections in a row the live model may simply be better, so learning is kept in order to catch up.
_MOST_UNDONE_IN_A_ROW = 2

# Counters are smoothed towards the schema's click rate. Changing that rate shifts their features, so it is changed only
# when it is off by this factor.
_STALE_RATE_FACTOR = 3


class Period(NamedTuple):
    """One period's labelled samples."""

    samples: Samples
    new: Index  # the groups that were shown in this period
    carried: Index  # the groups that the period before held out for its gate
    late: Sequence[LateLabels] = ()
    unseen_from: HoldoutStart | None = None  # if set, the live model has already learned the rows before this


class PeriodFit(NamedTuple):
    """What `OnlineLoop.fit` hands to `OnlineLoop.gate`."""

    period: Period
    held_out: Index  # the groups that were not learned, on which the gate judges
    rows_before: int  # how many rows the model had learned before this period
    verdict: Verdict | None = None  # set if there is no candidate: the period was empty or set aside, or it diverged
    enough_to_judge: bool = False  # whether the held-out rows have enough clicks to compare two models


class Candidates(Protocol):
    """Scores the held-out rows with the live model and with each new candidate. `candidates.py` implements it."""

    def score_live(self, samples: Samples, groups: Index) -> Scores | None:
        """Return the live model's heads [rows, H], or None if there is no live model."""

    def score_candidate(self, trainer: Trainer, period: Period, held_out: Index) -> Scores:
        """Freeze the trainer's model as the candidate, and return its heads [rows, H]."""


class OnlineLoop:
    """One model in incremental training. Call `fit` and then `gate` for each period."""

    def __init__(self, schema: Schema, config: NetworkConfig, *, two_stages: bool = True, gate: bool = True) -> None:
        """`two_stages` and `gate` are switched off only for `rankd replay`'s ablations."""
        self.schema = schema
        self.config = config
        self.state = LoopState()
        self.trainer: Trainer | None = None
        # The live model's expected clicks over the real ones, on the last held-out rows that had enough clicks.
        self.live_calibration: float | None = None
        self._two_stages = two_stages
        self._holds_out = gate
        # Between `fit` and `gate`, this is a copy of the trainer and the state, to which a rejection goes back.
        self._before_fit: tuple[Arrays | None, LoopState] | None = None

    @classmethod
    def after_fit(cls, trainer: Trainer, latest: Index) -> Self:
        """Continue a fit to files. It takes the place of the warm-up, and its `latest` groups set the normal rate."""
        samples = trainer.samples
        labels = samples.labels[samples.rows_of(latest)]
        loop = cls(trainer.schema, trainer.config)
        loop.trainer = trainer
        loop.state = LoopState(
            warming=False,
            rows=len(samples.rows),
            normal_rate=smoothed_rate(labels),
            normal_rows=len(labels),
            drawn=bool(samples.column("drawn").any()),
        )
        return loop

    def fit(self, period: Period, advance: Callable[[int], None] = lambda _: None) -> PeriodFit:
        """Check the period's labels, hold out its latest rows, learn the others, and calibrate on the held-out ones.

        Even if the new rows are set aside, the rows carried from the period before and any late labels are learned.
        `advance` is told how many rows each training step covered.
        """
        samples, state = period.samples, self.state
        refusal = check_period(state, samples, period.new)
        groups, held_out = self._split(period, period.new[:0] if refusal else period.new)
        checked = [without_anomalous_labels(state, labels) for labels in period.late]
        late = [labels for labels in checked if labels.labels]
        fit = PeriodFit(period, held_out, state.rows, refusal)
        if refusal and not len(groups) and not (late and self.trainer):
            return fit

        self._before_fit = trainer_state(self.trainer) if self.trainer else None, state.model_copy(deep=True)
        try:
            if len(groups):
                trainer = self._learn(samples, groups, advance)
            else:
                assert self.trainer is not None
                trainer = self.trainer
                trainer.use(samples)
            for labels in late:
                learn_late_labels(trainer, labels, _CALIBRATION_INERTIA)
            if not refusal and enough_to_judge(samples, held_out):
                fit = fit._replace(enough_to_judge=True)
                trainer.calibrate(held_out, trainer.logits(held_out), _CALIBRATION_INERTIA)
        except Diverged:
            return fit._replace(verdict=DIVERGED)
        return fit

    def gate(self, fit: PeriodFit, candidates: Candidates) -> Verdict:
        """Judge the fitted model against the live one, and undo the period's learning if it is rejected."""
        try:
            if fit.verdict == DIVERGED:
                return self._keep_or_undo(fit, DIVERGED)
            return fit.verdict or self._judge(fit, candidates)
        finally:
            self._before_fit = None  # the copy is as large as the model

    def _judge(self, fit: PeriodFit, candidates: Candidates) -> Verdict:
        assert self.trainer is not None
        samples, held_out, state = fit.period.samples, fit.held_out, self.state
        live = candidates.score_live(samples, held_out)
        clicks = samples.targets[samples.rows_of(held_out), 0].sum()
        if live is not None and fit.enough_to_judge and clicks > 0:
            self.live_calibration = float(np.nansum(live[:, 0]) / clicks)
        try:
            candidate = candidates.score_candidate(self.trainer, fit.period, held_out)
        except Diverged:  # the export found NaN
            return self._keep_or_undo(fit, DIVERGED)

        verdict = judge(samples, held_out, candidate, live)
        if verdict.outcome == "published" and state.doubt and live is not None:
            evidence = state.evidence.plus(samples, held_out, candidate, live)
            if refusal := refuse_doubted_refit(state.doubt, evidence):
                # The period itself was fine, so its learning is kept and it does not count as a rejection in a row.
                state.evidence = evidence.for_next_period()
                state.carry = bool(len(held_out))
                return refusal
            state.doubt = None
        return self._keep_or_undo(fit, verdict)

    def _split(self, period: Period, new: Index) -> tuple[Index, Index]:
        """Return the groups to learn, which begin with those carried over, and the groups to hold out."""
        state = self.state
        carried = period.carried if state.carry else period.carried[:0]
        held, start = np.zeros(len(new), bool), None
        if self._holds_out and len(new):
            held, start = hold_out(period.samples, new, period.unseen_from, widen=state.refit)
        state.carry, state.gate_from = False, start
        return np.concatenate([carried, new[~held]]), new[held]

    def _learn(self, samples: Samples, groups: Index, advance: Callable[[int], None]) -> Trainer:
        state = self.state
        schema = self._updated_schema(samples, groups)
        state.rows += int(samples.sizes[groups].sum())
        if self.trainer is None:
            self.trainer = Trainer(schema, self.config)
        elif state.warming:
            state.losses.append(self._relative_loss(self.trainer, samples, groups))
        trainer = self.trainer
        trainer.schema = schema
        trainer.use(samples)
        learn_period(trainer, groups, advance, warming=state.warming)
        if state.warming and _loss_has_levelled(state.losses):
            state.warming, state.losses = False, []
            if self._two_stages:
                split_stages(trainer)
        return trainer

    def _updated_schema(self, samples: Samples, groups: Index) -> Schema:
        """Return the schema with its bucket edges and its click rate brought up to date."""
        state = self.state
        schema = self.trainer.schema if self.trainer else fit_schema(self.schema, samples, groups)
        schema = update_schema(schema, samples, groups, state.numbers, refit=state.warming)
        rate = state.normal_rate
        if rate and not rate / _STALE_RATE_FACTOR < schema.click_rate < rate * _STALE_RATE_FACTOR:
            schema = schema.model_copy(update={"click_rate": rate})
        return schema

    def _relative_loss(self, trainer: Trainer, samples: Samples, groups: Index) -> float:
        """Return the model's loss on rows that it has not learned yet, over the loss of a constant guess."""
        trainer.use(samples)
        head = trainer.schema.heads[0]
        labels = samples.targets[samples.rows_of(groups), 0]
        guess = np.full(len(labels), labels.mean() if head.regression else self.state.normal_rate)
        model_loss = losses(head, labels, trainer.scores(groups)).mean()
        guess_loss = losses(head, labels, guess).mean()
        return float(model_loss / guess_loss) if guess_loss else 1.0

    def _keep_or_undo(self, fit: PeriodFit, verdict: Verdict) -> Verdict:
        """Undo a rejected period's learning, unless too many were undone in a row. NaN is always undone."""
        rejected = verdict.outcome == "rejected"
        if rejected and (self.state.rejected < _MOST_UNDONE_IN_A_ROW or "NaN" in verdict.reason):
            assert self._before_fit is not None
            arrays, self.state = self._before_fit
            self.trainer = restore_trainer(arrays) if arrays else None
        else:
            self.state.carry = bool(len(fit.held_out))
        self.state.rejected = self.state.rejected + 1 if rejected else 0
        return verdict


def _loss_has_levelled(period_losses: list[float]) -> bool:
    if len(period_losses) < _WARM_UP_PERIODS:
        return False
    earlier, later = np.median(np.reshape(period_losses[-_WARM_UP_PERIODS:], (2, -1)), axis=1)
    return bool(later > earlier - _WARM_UP_GAIN)
