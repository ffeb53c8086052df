"""Negatives for logs that hold only clicks."""

import numpy as np

from rankd_training.data.columns import Index

LATELY = 5000  # clicks
_REFRESH = 50  # clicks between two looks at which items there are
_TRIES = 8


def draw(items: Index, requests: Index, count: int, timed: bool, random: np.random.Generator) -> Index:
    """[clicks, count] items, half evenly and half by popularity; 0 where none was found but the request's own.

    If `timed`, the clicks are in time order and each draws from the clicks before it; otherwise from all.
    """
    drawn = np.zeros((len(items), count), np.intp)
    stride = int(items.max(initial=0)) + 1
    clicked = np.unique(requests * stride + items)
    step = _REFRESH if timed else len(items)
    for start in range(0, len(items), step):
        block = slice(start, start + step)
        # The first clicks have none before them, and draw from each other.
        popular = items[max(0, start - LATELY) : start] if timed and start else items[block]
        even, out = np.unique(popular), drawn[block]
        evenly = (np.arange(len(out))[:, None] + np.arange(count)) % 2 == 0
        for _ in range(_TRIES):
            proposed = np.where(evenly, random.choice(even, out.shape), random.choice(popular, out.shape))
            pairs = requests[block, None] * stride + proposed
            free = clicked.take(clicked.searchsorted(pairs), mode="clip") != pairs
            np.copyto(out, proposed, where=free & (out == 0))
            if out.all():
                break
    return drawn
