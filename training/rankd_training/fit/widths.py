"""Adaptive widths (after Joglekar et al. 2020): rarer values get narrower rows, so that the table fits a budget."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rankd.errors import RankdError


def choose_widths(
    counts: NDArray[np.float32], depths: Sequence[int], reserved: int, megabytes: float | None
) -> NDArray[np.int32] | None:
    """Each row's embedding width, or None if all fit in full. `depths` are the columns' places in an embedding.

    A width grows with the root of the value's frequency, so each field falls into blocks by its own frequencies.
    """
    full = max(depths) + 1
    if megabytes is None or 4 * (len(counts) + reserved) * len(depths) <= megabytes * 1e6:
        return None
    size = 4 * (1 + (np.array(depths) < np.arange(full + 1)[:, None]).sum(axis=1))  # at each width, with its start
    room, roots = megabytes * 1e6 - reserved * size[-1] - 4, np.sqrt(counts, dtype=np.float64)
    if (least := size[0] * len(counts)) > room:
        raise RankdError(
            f"embedding_mb is {megabytes:g}, and {len(counts):,} values need {megabytes + (least - room) / 1e6:.3g} MB"
            " with no embedding at all. Raise it, or min_count."
        )
    low, high = 0.0, float(full)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if size[_widths(roots, middle, full)].sum() <= room else (low, middle)
    return _widths(roots, low, full)


def _widths(roots: NDArray[np.float64], scale: float, full: int) -> NDArray[np.int32]:
    return np.asarray(np.minimum(np.round(roots * scale), full), np.int32)
