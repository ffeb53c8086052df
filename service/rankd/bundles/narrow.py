"""Mixed-dimension embeddings: a table that saves memory by keeping narrower rows for rarer values."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features.encoder import Inputs


class NarrowTable(NamedTuple):
    """An embedding table whose rows differ in width. The columns that a row lacks are zero."""

    values: NDArray[np.float32]  # the rows, end to end
    starts: NDArray[Any]  # where each row begins in `values`, and last where they end
    places: NDArray[np.intp]  # the place of each column within a stored row
    reserved: int  # the padding, unknown and missing rows, whose numbers the graph knows

    def expand(self, inputs: Inputs) -> tuple[NDArray[np.float32], Inputs]:
        """Build a full-width table of just the rows that the inputs use, and renumber the inputs for it."""
        wanted = [np.arange(self.reserved)]
        renumbered = dict(inputs)
        count = self.reserved
        for name, rows in inputs.items():
            if rows.dtype == np.int32:  # the inputs of this type are the ones that hold row numbers
                known = rows >= self.reserved
                wanted.append(rows[known])
                renumbered[name] = rows.copy()
                renumbered[name][known] = np.arange(count, count + len(wanted[-1]))
                count += len(wanted[-1])
        rows = np.concatenate(wanted)
        index = self.starts[rows, None].astype(np.intp) + self.places
        is_stored = index < self.starts[rows + 1, None]
        return self.values.take(index, mode="clip") * is_stored, renumbered
