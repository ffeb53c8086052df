"""Splitting the samples into training, validation and test sets, and checking that those can be used."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd_training.io.columns import Index
from rankd_training.io.event_tables import EVENTS, TEST, UPDATED_AT, VALIDATION
from rankd_training.samples.data_files import DataFiles
from rankd_training.samples.dataset import Samples


class DataSplit(NamedTuple):
    """The numbers of the groups in each set."""

    train: Index
    validation: Index
    test: Index
    later: Index  # the groups of data.events that were held out for being the latest, in time order


def split(samples: Samples) -> DataSplit:
    """Split the samples, keeping each request whole.

    A validation or test set that has no file of its own takes a tenth of the events' rows: the latest if the log has
    times, and otherwise random ones. The random choice ignores the model's seed, so all models share their test rows.
    """
    parts = samples.parts.copy()
    events: Index = np.flatnonzero(parts == EVENTS)
    requests = _request_order(samples, events)
    request_rows: NDArray[np.float64] = np.bincount(requests, samples.sizes[events]).astype(np.float64, copy=False)
    rows_to_end: NDArray[np.float64] = request_rows[::-1].cumsum()[::-1]  # a request's rows, and those of all after it
    rows_to_end = rows_to_end[requests]
    total = float(request_rows.sum())
    without_file = [part for part in (TEST, VALIDATION) if part not in parts]
    # With neither file, validation takes the last two tenths, and then the test takes the last one back.
    for tenths, part in reversed(list(enumerate(without_file, 1))):
        is_held_out: NDArray[np.bool_] = rows_to_end * 10 <= tenths * total
        held_out: Index = events[is_held_out]
        parts[held_out] = part
    train, validation, test = (np.flatnonzero(parts == part) for part in (EVENTS, VALIDATION, TEST))
    if not (len(train) and len(validation) and len(test)):
        raise RankdError(f"{len(request_rows)} requests are too few to split into training, validation and test rows.")
    _check_training_labels(samples, train)
    moved: NDArray[np.bool_] = parts[events] != EVENTS
    return DataSplit(train, validation, test, events[moved] if samples.timed else events[:0])


def _request_order(samples: Samples, groups: Index) -> Index:
    """Number the groups' requests from 0: in time order if the log has times, and otherwise at random."""
    first_rows: Index = samples.starts[groups]
    requests: Index = samples.column("request")[first_rows]
    _, requests = np.unique(requests, return_inverse=True)
    if samples.timed:
        return requests
    shuffled: Index = np.random.default_rng(0).permutation(int(requests.max(initial=0)) + 1)
    return shuffled[requests]


def _check_training_labels(samples: Samples, train: Index) -> None:
    """Refuse training rows that all have the same main label, or that all lack an auxiliary one."""
    labels: NDArray[np.float32] = samples.targets[samples.rows_of(train), 0]
    if not np.ptp(labels):
        raise RankdError(f"Every training row has the label {labels[0]:g}; a ranker needs rows that differ in it.")
    for name in _unknown_labels(samples, train):
        raise RankdError(f'No training row has the label "{name}": it is empty, or its window never closes.')


def untested_labels(samples: Samples, parts: DataSplit) -> list[str]:
    """Return a warning for each auxiliary label that no test row has."""
    return [
        f'No test row has the label "{name}", since its window is still open there; it is learned unmeasured.'
        for name in _unknown_labels(samples, parts.test)
    ]


def _unknown_labels(samples: Samples, groups: Index) -> list[str]:
    """List the auxiliary labels that the log has a column for, but that are unknown in all the groups' rows."""
    names = []
    for k, head in enumerate(samples.heads):
        if f"label.{head.name}" in samples.rows:
            targets: NDArray[np.float32] = samples.targets[samples.rows_of(groups), k]
            if np.isnan(targets).all():
                names.append(head.name)
    return names


def check_updated_at(log: DataFiles, schema: Schema, samples: Samples, groups: Index) -> None:
    """Refuse a users' or an items' file whose `updated_at` hides a feature from all the training `groups`."""
    for kind, file in log.catalogues.items():
        if file.updated_at is None:
            continue
        for field in schema.side(kind):
            if field.name in file.table and not samples.code_counts(field, groups)[1:].any():
                raise RankdError(
                    f'{file.table.sources[0].path}: no value of "{field.name}" was known at any training row, going by'
                    f" {UPDATED_AT}. Remove that column if the values held before then."
                )
