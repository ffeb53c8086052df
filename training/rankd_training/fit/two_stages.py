"""Learning one period.

Stage 1 goes first, with the embeddings and the vocabulary as they were served, so it meets unknown ids at their real
rate. Stage 2 then admits the new ids and trains the embeddings, with a network of its own.
"""

from collections.abc import Callable
from copy import deepcopy

import numpy as np

from rankd_training.data.columns import Index
from rankd_training.fit.trainer import Pace, Trainer

# A period's rows are seen once, so they need less L2 than epochs do; and a new id has few steps to find its place.
WARM_PACE, FIRST_PACE, SECOND_PACE = Pace(1, 1.5, 0.2), Pace(0.2, 0.3, 0), Pace(0.3, 1.5, 0.2)
SMALLEST_BATCH = 128
_FIRST_STEPS, _MOST_PASSES = 100, 8


def split_stages(trainer: Trainer) -> None:
    trainer.first = deepcopy(trainer.second)


def learn_period(trainer: Trainer, groups: Index, advance: Callable[[int], None], *, warming: bool = False) -> None:
    rows = int(trainer.samples.sizes[groups].sum())
    size = trainer.config.batch_size or int(np.clip(rows // 200, min(SMALLEST_BATCH, max(32, rows // 4)), 1024))
    trainer.periods += 1
    trainer.seed()
    if trainer.first:
        trainer.learn(trainer.first, groups, size, FIRST_PACE)
    trainer.set_dropout(groups[:0] if trainer.first else groups)  # stage 1 has no need of stage 2's strangers
    trainer.admit(groups)
    # A network that starts from nothing needs some steps, however few rows there are.
    passes = int(np.clip(_FIRST_STEPS * size // rows, 1, _MOST_PASSES)) if warming and trainer.periods == 1 else 1
    for _ in range(passes):
        trainer.learn(trainer.second, groups, size, WARM_PACE if warming else SECOND_PACE, [advance])
    if trainer.table.evict(trainer.periods - trainer.config.stale_after):
        trainer.use(trainer.samples)
