"""An exponential moving average (EMA) of a model's weights.

It ranks better than the last step's weights, which carry that batch's noise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

_UPDATES_PER_HORIZON = 20  # an update after every step would cost a pass over the whole table


class WeightAverage:
    """Keeps the average beside the model. Old weights fade over `horizon` rows."""

    def __init__(self, weights: Callable[[], list[Tensor]], horizon: int) -> None:
        self._weights = weights
        self._rows_per_update = horizon / _UPDATES_PER_HORIZON
        self._average = [tensor.clone() for tensor in weights()]
        self._rows_since_update = 0
        self._updates = 0

    def advance(self, rows: int) -> None:
        """Count a training step's rows, and update the average if enough have passed."""
        self._rows_since_update += rows
        if self._rows_since_update >= self._rows_per_update:
            self._rows_since_update = 0
            self._updates += 1
            share = max(1 / _UPDATES_PER_HORIZON, 3 / (self._updates + 2))  # the first, random weights fade faster
            for average, tensor in zip(self._average, self._weights(), strict=True):
                average.lerp_(tensor.cpu(), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights inside the block, and its own again afterwards."""
        own = [tensor.clone() for tensor in self._weights()]
        copy_weights(self._weights(), self._average)
        yield
        copy_weights(self._weights(), own)


def copy_weights(weights: list[Tensor], values: list[Tensor]) -> None:
    """Overwrite each of `weights` in place with its counterpart in `values`."""
    for tensor, value in zip(weights, values, strict=True):
        tensor.copy_(value)
