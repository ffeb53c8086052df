"""What the score step tells the metrics about each ranking."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Encoded
from rankd.ranking.candidates import CandidateList
from rankd.ranking.model import ServedModel

STAGES = "user", "items", "network"  # the first two are the parts of the fetch step


class Trace(NamedTuple):
    """A ranking's inputs, predictions and timings. The OOV rate and other metrics are counted from these later.

    It holds no more of the request than those need, since traces wait in memory until they are counted.
    """

    model: ServedModel
    user: Encoded  # [1, 1, …]
    items: Encoded  # [N, …]
    now: int
    heads: NDArray[np.float32]  # [N, H]
    looked_up: int  # items that were asked of the cache
    misses: int  # those of them that it lacked
    seconds: tuple[float, ...]  # spent in each of the STAGES

    @classmethod
    def of(cls, candidates: CandidateList, model: ServedModel, seconds: tuple[float, ...]) -> Trace:
        return cls(
            model,
            candidates.user,
            candidates.items,
            candidates.now,
            candidates.heads,
            candidates.cache_lookups,
            candidates.cache_misses,
            seconds,
        )
