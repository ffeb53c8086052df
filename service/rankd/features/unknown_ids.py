"""Unknown (out-of-vocabulary, OOV) and missing values: the default embedding that each gets, and their count.

An id that the model has never seen, such as a cold-start user or item, is normal and never an error. It takes its
field's "unknown" row of the embedding table, which training learns like any other. A value that is absent takes the
field's "missing" row. The OOV count is read back from those rows, off the request's path, and is reported as
`rankd_unknown_values_total`.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rankd.features.ids import MISSING_ID
from rankd.features.schema import PADDING_ROW, Field, Schema
from rankd.features.vocabulary import Vocabulary


class RowLookup:
    """Finds the embedding rows of some fields' FeatureIDs, with each field's defaults for those that have none."""

    def __init__(
        self, fields: Sequence[Field], columns: Sequence[slice], schema: Schema, vocabulary: Vocabulary
    ) -> None:
        """`columns` says where each field's values lie along the last axis."""
        self._columns = list(zip(fields, columns, strict=True))
        self._vocabulary = vocabulary
        self._first_known_row = schema.reserved_rows
        width = columns[-1].stop if columns else 0
        self._unknown_rows = np.zeros(width, np.int32)
        self._missing_rows = np.full(width, PADDING_ROW, np.int32)
        for field, span in self._columns:
            self._unknown_rows[span] = schema.unknown_row(field)
            self._missing_rows[span][:1] = schema.missing_row(field)  # the rest of a list's columns are padding

    def rows_or_defaults(self, ids: NDArray[np.uint64], columns: slice = slice(None)) -> NDArray[np.int32]:
        """Each id's own row, or else its field's unknown or missing row. `ids` may hold just some of the columns."""
        unknown_rows = self._unknown_rows[columns]
        if np.count_nonzero(ids) == ids.size:  # none is missing
            return self._vocabulary.rows(ids, unknown_rows)
        present = ids != MISSING_ID
        rows = np.where(present, unknown_rows, self._missing_rows[columns])
        rows[present] = self._vocabulary.rows(ids[present], rows[present])
        return rows

    def count_unknown(self, rows: NDArray[np.int32]) -> list[tuple[Field, int, int]]:
        """The OOV count of rows [n, ·]: each field, how many of its values are unknown, and how many it has in all."""
        by_column = np.ascontiguousarray(rows.T)  # numpy is slow to count along an axis
        is_unknown = by_column == self._unknown_rows[:, None]
        is_known = by_column >= self._first_known_row
        counts = []
        for field, span in self._columns:
            unknown = int(np.count_nonzero(is_unknown[span]))
            counts.append((field, unknown, unknown + int(np.count_nonzero(is_known[span]))))
        return counts
