"""A running average of a model's weights. It ranks better than the last step's, which carry that batch's noise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

_LOOKS = 20  # for each horizon; an average after every step would cost a pass over the whole table


class WeightAverage:
    def __init__(self, weights: Callable[[], list[Tensor]], horizon: int) -> None:
        """Old weights fade over `horizon` rows, and faster at the start, while they are still random."""
        self._weights, self._interval = weights, horizon / _LOOKS
        self._average = [tensor.clone() for tensor in weights()]
        self._rows, self._looks = 0, 0

    def advance(self, rows: int) -> None:
        self._rows += rows
        if self._rows >= self._interval:
            self._rows, self._looks = 0, self._looks + 1
            for average, tensor in zip(self._average, self._weights(), strict=True):
                average.lerp_(tensor.cpu(), max(1 / _LOOKS, 3 / (self._looks + 2)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights inside, and its own again afterwards."""
        own = [tensor.clone() for tensor in self._weights()]
        assign(self._weights(), self._average)
        yield
        assign(self._weights(), own)


def assign(weights: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(weights, values, strict=True):
        tensor.copy_(value)
