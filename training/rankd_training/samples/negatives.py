"""Negatives for logs that hold only clicks."""

import numpy as np
from numpy.typing import NDArray

from rankd_training.io.columns import Index

LATELY = 5000  # clicks
_REFRESH = 50  # clicks between two looks at which items there are
_TRIES = 8


def draw(
    items: Index, requests: Index, count: int, timed: bool, random: np.random.Generator
) -> tuple[Index, NDArray[np.bool_]]:
    """[clicks, count] items, half evenly and half by popularity; 0 where none was found but the request's own.

    If `timed`, the clicks are in time order and each draws from the clicks before it; otherwise from all.
    Also returns whether each click's own item was among those to draw from.
    """
    drawn, drawable = np.zeros((len(items), count), np.intp), np.zeros(len(items), bool)
    stride = int(items.max(initial=0)) + 1
    clicked = np.unique(requests * stride + items)
    step = _REFRESH if timed else max(1, len(items))
    for start in range(0, len(items), step):
        block = slice(start, start + step)
        # The first clicks have none before them, and draw from each other.
        popular = items[max(0, start - LATELY) : start] if timed and start else items[block]
        even, out = np.unique(popular), drawn[block]
        drawable[block] = np.isin(items[block], even)
        evenly = (np.arange(len(out))[:, None] + np.arange(count)) % 2 == 0
        shares = random.random((*out.shape, _TRIES))  # by click, so that none depends on the clicks after it
        for attempt in range(_TRIES):
            share = shares[:, :, attempt]
            proposed = np.where(
                evenly, even[(share * len(even)).astype(int)], popular[(share * len(popular)).astype(int)]
            )
            pairs = requests[block, None] * stride + proposed
            free = clicked.take(clicked.searchsorted(pairs), mode="clip") != pairs
            np.copyto(out, proposed, where=free & (out == 0))
            if out.all():
                break
    return drawn, drawable
