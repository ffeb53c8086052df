"""An embedding table whose rare rows are narrower. What a row lacks is zero."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Inputs


class NarrowTable(NamedTuple):
    values: NDArray[np.float32]  # the rows, end to end
    starts: NDArray[Any]  # where each begins, and then the end
    places: NDArray[np.intp]  # of each column within a stored row
    reserved: int

    def local(self, inputs: Inputs) -> tuple[NDArray[np.float32], Inputs]:
        """A full table of just the rows that the inputs use, and the inputs renumbered for it."""
        wanted, renumbered, first = [np.arange(self.reserved)], dict(inputs), self.reserved
        for name, rows in inputs.items():
            if rows.dtype == np.int32:
                wanted.append(rows[known := rows >= self.reserved])
                renumbered[name] = rows.copy()
                renumbered[name][known] = np.arange(first, first := first + len(wanted[-1]))
        rows = np.concatenate(wanted)
        index = self.starts[rows, None].astype(np.intp) + self.places
        return self.values.take(index, mode="clip") * (index < self.starts[rows + 1, None]), renumbered
