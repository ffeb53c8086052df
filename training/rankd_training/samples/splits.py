"""Training, validation and test groups."""

from typing import NamedTuple

import numpy as np

from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd_training.io.columns import Index
from rankd_training.io.data_files import EVENTS, TEST, UPDATED_AT, VALIDATION, DataFiles
from rankd_training.samples.dataset import Samples


class DataSplit(NamedTuple):
    train: Index
    validation: Index
    test: Index
    later: Index  # the groups that were held out by time, in time order


def split(samples: Samples) -> DataSplit:
    """A part that has no file of its own is a tenth of the events: the last by time, or else at random.

    The random choice does not follow a model's seed, so that all models are tested on the same rows.
    """
    part = samples.parts
    events = np.flatnonzero(part == EVENTS)
    _, request = np.unique(samples.column("request")[samples.starts[events]], return_inverse=True)
    if not samples.timed:
        request = np.random.default_rng(0).permutation(request.max(initial=0) + 1)[request]
    rows = np.bincount(request, samples.sizes[events])
    rows_from = rows[::-1].cumsum()[::-1][request]  # the rows of this request and all after it
    carved = [held for held in (TEST, VALIDATION) if held not in part]
    for tenths, held in reversed(list(enumerate(carved, 1))):
        part[events[rows_from * 10 <= tenths * rows.sum()]] = held
    train, validation, test = (np.flatnonzero(part == k) for k in (EVENTS, VALIDATION, TEST))
    if not (len(train) and len(validation) and len(test)):
        raise RankdError(f"{len(rows)} requests are too few to split into training, validation and test rows.")
    if not np.ptp(labels := samples.targets[samples.rows_of(train), 0]):
        raise RankdError(f"Every training row has the label {labels[0]:g}; a ranker needs rows that differ in it.")
    for k, head in enumerate(samples.heads):
        if f"label.{head.name}" in samples.rows and np.isnan(samples.targets[samples.rows_of(train), k]).all():
            raise RankdError(f'No training row has the label "{head.name}": it is empty, or its window never closes.')
    return DataSplit(train, validation, test, events[part[events] != EVENTS] if samples.timed else events[:0])


def untested_labels(samples: Samples, parts: DataSplit) -> list[str]:
    unknown = np.isnan(samples.targets[samples.rows_of(parts.test)]).all(axis=0)
    return [
        f'No test row has the label "{head.name}", since its window is still open there; it is learned unmeasured.'
        for k, head in enumerate(samples.heads)
        if np.asarray(unknown)[k] and f"label.{head.name}" in samples.rows
    ]


def check_versions(log: DataFiles, schema: Schema, samples: Samples, groups: Index) -> None:
    for kind, file in log.catalogues.items():
        for field in schema.side(kind):
            if file.updated_at is not None and field.name in file.table and not samples.uses(field, groups)[1:].any():
                raise RankdError(
                    f'{file.table.sources[0].path}: no value of "{field.name}" was known at any training row, going by'
                    f" {UPDATED_AT}. Remove that column if the values held before then."
                )
