"""Learning one period.

Stage 1 goes first, with the embeddings and the vocabulary as they were served, so it meets unknown ids at their real
rate. Stage 2 then admits the new ids and trains the embeddings, with a network of its own.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from rankd_training.fit.trainer import Trainer, TrainingFactors
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples

# A period's rows are seen once, so they need less L2 than epochs do; and a new id has few steps to find its place.
WARM_PACE, FIRST_PACE, SECOND_PACE = (
    TrainingFactors(1, 1.5, 0.2),
    TrainingFactors(0.2, 0.3, 0),
    TrainingFactors(0.3, 1.5, 0.2),
)
SMALLEST_BATCH = 128
_FIRST_STEPS, _MOST_PASSES = 100, 8


class LateLabels(NamedTuple):
    """Rows of an earlier period, whose window for some further labels has just closed."""

    samples: Samples
    groups: Index
    labels: list[str]


def split_stages(trainer: Trainer) -> None:
    trainer.first = deepcopy(trainer.second)


def _batch_size(trainer: Trainer, rows: int) -> int:
    return trainer.config.batch_size or int(np.clip(rows // 200, min(SMALLEST_BATCH, max(32, rows // 4)), 1024))


def learn_late(trainer: Trainer, late: LateLabels, inertia: float) -> None:
    present, size = trainer.samples, _batch_size(trainer, int(late.samples.sizes[late.groups].sum()))
    trainer.use(late.samples)
    trainer.calibrate(late.groups, trainer.logits(late.groups), inertia, late.labels)
    for stage in filter(None, (trainer.second, trainer.first)):
        trainer.learn(stage, late.groups, size, WARM_PACE, late=late.labels)
    trainer.use(present)


def learn_period(trainer: Trainer, groups: Index, advance: Callable[[int], None], *, warming: bool = False) -> None:
    size = _batch_size(trainer, rows := int(trainer.samples.sizes[groups].sum()))
    trainer.periods += 1
    trainer.seed()
    if trainer.first:
        trainer.learn(trainer.first, groups, size, FIRST_PACE)
    trainer.set_dropout(groups[:0] if trainer.first else groups)  # stage 1 has no need of stage 2's strangers
    trainer.admit(groups)
    if warming:
        trainer.prepare(groups)
    # A network that starts from nothing needs some steps, however few rows there are.
    passes = int(np.clip(_FIRST_STEPS * size // rows, 1, _MOST_PASSES)) if warming and trainer.periods == 1 else 1
    for _ in range(passes):
        trainer.learn(trainer.second, groups, size, WARM_PACE if warming else SECOND_PACE, [advance])
    if trainer.table.evict(trainer.periods - trainer.config.stale_after):
        trainer.use(trainer.samples)
