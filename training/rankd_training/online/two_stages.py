"""Learning one period in two stages, so that the served network is trained for cold start.

Stage 1 goes first, with the embeddings and the vocabulary as they were served, so it meets unknown ids at their real
rate. Stage 2 then admits the new ids and trains the embeddings, with a network of its own. What is served is stage 1's
network with stage 2's embeddings.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rankd_training.fit.trainer import Trainer, TrainingFactors
from rankd_training.io.columns import Index
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples

# A period's rows are seen once, so they need less L2 than epochs do; and a new id has few steps to find its place.
_WARM_UP_FACTORS = TrainingFactors(network=1, embeddings=1.5, l2=0.2)
_STAGE_1_FACTORS = TrainingFactors(network=0.2, embeddings=0.3, l2=0)
_STAGE_2_FACTORS = TrainingFactors(network=0.3, embeddings=1.5, l2=0.2)

_SMALLEST_BATCH = 128
_FIRST_PERIOD_STEPS = 100  # a network that starts from nothing needs about so many, however few rows there are
_FIRST_PERIOD_MOST_PASSES = 8
_HELD_OUT_PERIODS = 8  # a fit to files learns its validation and test rows in so many periods


class LateLabels(NamedTuple):
    """Rows of an earlier period, for which the longer window of some auxiliary labels has just closed."""

    samples: Samples
    groups: Index
    labels: list[str]


def split_stages(trainer: Trainer) -> None:
    """End the warm-up: stage 1 starts as a copy of stage 2."""
    trainer.first = deepcopy(trainer.second)


def learn_period(trainer: Trainer, groups: Index, advance: Callable[[int], None], *, warming: bool = False) -> None:
    """Train stage 1, admit the new ids, train stage 2, and evict stale ids. A warm-up has no stage 1 yet."""
    rows = int(trainer.samples.sizes[groups].sum())
    batch_size = _batch_size(trainer, rows)
    trainer.periods += 1
    trainer.seed()
    if trainer.first:
        trainer.learn(trainer.first, groups, batch_size, _STAGE_1_FACTORS)
    # Stage 1 has met the real unknown ids, so stage 2 then needs only the lowest rate of id dropout.
    trainer.set_dropout(groups[:0] if trainer.first else groups)
    trainer.admit(groups)
    if warming:
        trainer.prepare(groups)
    passes = 1
    if warming and trainer.periods == 1:
        passes = int(np.clip(_FIRST_PERIOD_STEPS * batch_size // rows, 1, _FIRST_PERIOD_MOST_PASSES))
    for _ in range(passes):
        trainer.learn(trainer.second, groups, batch_size, _WARM_UP_FACTORS if warming else _STAGE_2_FACTORS, [advance])
    if trainer.table.evict(trainer.periods - trainer.config.stale_after):
        trainer.use(trainer.samples)


def learn_late_labels(trainer: Trainer, late: LateLabels, calibration_inertia: float) -> None:
    """Calibrate and train the auxiliary heads of the late labels, in both stages. The main head does not change."""
    current_samples = trainer.samples
    batch_size = _batch_size(trainer, int(late.samples.sizes[late.groups].sum()))
    trainer.use(late.samples)
    trainer.calibrate(late.groups, trainer.logits(late.groups), calibration_inertia, late.labels)
    for stage in filter(None, (trainer.second, trainer.first)):
        trainer.learn(stage, late.groups, batch_size, _WARM_UP_FACTORS, late=late.labels)
    trainer.use(current_samples)


def learn_held_out(trainer: Trainer, groups: Index, progress: Progress, cut: int = 0) -> NDArray[np.float32]:
    """Learn the rows that a fit to files held out by time, period by period, so that the newest ids are known.

    Each period is scored before it is learned, with its new ids still unknown. Those scores set the calibration, and
    are returned as heads [rows, H]. A period begins after the moment `cut`, so that the rows after it are scored by a
    model that knows all rows before it.
    """
    split_stages(trainer)
    if not len(groups):
        return np.zeros((0, len(trainer.schema.heads)), np.float32)
    periods: list[Index] = []
    for part in np.array_split(groups, min(_HELD_OUT_PERIODS, len(groups))):
        periods += np.split(part, [(trainer.samples.times[part] <= cut).sum()])
    scored = []
    with progress.bar("Catching up", int(trainer.samples.sizes[groups].sum())) as advance:
        for period in filter(len, periods):
            scored.append(trainer.logits(period))
            learn_period(trainer, period, advance)
    logits = np.concatenate(scored)
    trainer.calibrate(groups, logits)
    with torch.no_grad():
        return trainer.scorer.values(trainer.scorer.calibrated(torch.from_numpy(logits))).numpy()


def _batch_size(trainer: Trainer, rows: int) -> int:
    """Return the configured size, or one that makes about 200 steps of the period."""
    smallest = min(_SMALLEST_BATCH, max(32, rows // 4))
    return trainer.config.batch_size or int(np.clip(rows // 200, smallest, 1024))
