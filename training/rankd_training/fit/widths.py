"""Adaptive widths (after Joglekar et al. 2020): rarer values get narrower rows, so that the table fits a budget."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rankd.errors import RankdError


def choose_widths(
    counts: NDArray[np.float32], depths: Sequence[int], reserved: int, megabytes: float | None
) -> NDArray[np.int32] | None:
    """Return each row's embedding width, or None if all rows fit the budget at full width.

    A width grows with the square root of the value's frequency, so each field falls into blocks by its own frequencies.
    `depths` is as in `EmbeddingTable`, and the `reserved` rows always have the full width.
    """
    full = max(depths) + 1
    if megabytes is None or 4 * (len(counts) + reserved) * len(depths) <= megabytes * 1e6:
        return None
    # A stored row takes 4 bytes for each of its columns, and 4 for the offset at which it starts.
    bytes_at_width = 4 * (1 + (np.array(depths) < np.arange(full + 1)[:, None]).sum(axis=1))
    room = megabytes * 1e6 - reserved * bytes_at_width[-1] - 4
    least = bytes_at_width[0] * len(counts)
    if least > room:
        raise RankdError(
            f"embedding_mb is {megabytes:g}, and {len(counts):,} values need {megabytes + (least - room) / 1e6:.3g} MB"
            " with no embedding at all. Raise it, or min_count."
        )
    # Bisection finds the largest scale at which the table fits.
    roots = np.sqrt(counts, dtype=np.float64)
    low, high = 0.0, float(full)
    for _ in range(40):
        middle = (low + high) / 2
        if bytes_at_width[_widths(roots, middle, full)].sum() <= room:
            low = middle
        else:
            high = middle
    return _widths(roots, low, full)


def _widths(roots: NDArray[np.float64], scale: float, full: int) -> NDArray[np.int32]:
    return np.asarray(np.minimum(np.round(roots * scale), full), np.int32)
