"""Live counters of impressions and clicks: their state, how two states add up, and the features that a state gives.

Counts decay exponentially, so a state has a fixed size and the order of events does not matter. Serving and
training both compute counters with these functions.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.clock import DAY, HOUR, MINUTE
from rankd.features.ids import feature_ids
from rankd.features.schema import CLICK

Ids = NDArray[np.uint64]
# A state has WIDTH numbers: the times of the latest and of the first event, then the impressions for each half-life,
# then the clicks for each. The counts are as of the latest event.
States = NDArray[np.float64]

HALF_LIVES = 10 * MINUTE, HOUR, 6 * HOUR, 2 * DAY, np.inf
LABEL_PREFIX = (
    "label:"  # a counted field whose name is this and a label's counts that auxiliary label in place of clicks
)
TTL = 90 * DAY  # a counter is forgotten this long after it last changed
_HORIZONS = len(HALF_LIVES)
WIDTH = 2 + 2 * _HORIZONS
FEATURES = 2 + 3 * _HORIZONS  # how many numbers the network reads for one counter
EMPTY = np.array([-1e18, 1e18, *[0.0] * 2 * _HORIZONS])  # the state without events; adding it changes nothing
SHOWN = slice(2, 2 + _HORIZONS)
CLICKED = slice(2 + _HORIZONS, WIDTH)

_DECAY_PER_MILLISECOND = np.tile(-np.log(2) / np.array(HALF_LIVES), 2)
_DECAY_PER_MINUTE = (_DECAY_PER_MILLISECOND * MINUTE).astype(np.float32)
_MAX_AGE = 30 * DAY  # an older event is read as this old


def item_counters(keys: Iterable[str | None], name: str = "") -> Ids:
    """The id of each item's own counter, or with `name`, of its counter for that label.

    The counter of a field's value needs no such function, since its id is the value's FeatureID.
    """
    return np.array(feature_ids(repeat(name), list(keys)), np.uint64)


def counted_type(name: str) -> str:
    """The type of the events that this counted field treats as clicks."""
    return name.removeprefix(LABEL_PREFIX) if name.startswith(LABEL_PREFIX) else CLICK


def event_states(times: NDArray[Any], clicked: NDArray[np.bool_]) -> States:
    """One state for each event, which is a click or else an impression."""
    states = np.empty((len(times), WIDTH))
    states[:, :2] = times[:, None]
    states[:, SHOWN] = ~clicked[:, None]
    states[:, CLICKED] = clicked[:, None]
    return states


def _counts_at(states: States, now: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(states[..., 2:] * np.exp((now - states[..., :1]) * _DECAY_PER_MILLISECOND))


def add(a: States, b: States) -> States:
    """The states that the events of both `a` and `b` make, row by row."""
    latest = np.maximum(a[:, :1], b[:, :1])
    return np.hstack([latest, np.minimum(a[:, 1:2], b[:, 1:2]), _counts_at(a, latest) + _counts_at(b, latest)])


def clamp_future_times(states: States, limit: int, now: int) -> States:
    """Move the future times of a state back to `now`, if its latest event is after `limit`.

    Left alone, a time from a wrong clock would stop all decay and make new events count for nothing.
    """
    return np.hstack([np.where((states[:, :1] > limit) & (states[:, :2] > now), now, states[:, :2]), states[:, 2:]])


def negated(states: States) -> States:
    """The states that take these counts away again when they are added."""
    return np.hstack([states[:, :2], -states[:, 2:]])


def sum_runs(states: States, starts: NDArray[np.intp]) -> States:
    """The sum of each run of consecutive states. `starts` holds the index at which each run begins."""
    if not len(states):
        return states
    latest = np.maximum.reduceat(states[:, :1], starts)
    first = np.minimum.reduceat(states[:, 1:2], starts)
    counts = _counts_at(states, latest.repeat(np.diff(starts, append=len(states)), axis=0))
    return np.hstack([latest, first, np.add.reduceat(counts, starts)])


def sum_by_id(ids: Ids, states: States) -> tuple[Ids, States]:
    """Sum the states by id, and return the distinct ids with their sums. States under MISSING_ID are left out."""
    order = np.argsort(ids, kind="stable")[len(ids) - np.count_nonzero(ids) :]  # MISSING_ID is 0, so it sorts first
    distinct, starts = np.unique(ids[order], return_index=True)
    return distinct, sum_runs(states[order], starts)


def as_of(states: States, now: Any) -> NDArray[np.float32]:
    """Decay the states to the moment `now`.

    The result [WIDTH, …] holds the minutes since the latest and since the first event, and then the counts.
    The short axis goes first, since numpy is slow along a last axis of a few values.
    """
    states = states.transpose(-1, *range(states.ndim - 1))
    out = states.astype(np.float32, order="C")
    np.maximum((now - states[:2]) / MINUTE, 0, out=out[:2], casting="same_kind")
    out[2:] *= np.exp(np.maximum(np.multiply.outer(_DECAY_PER_MINUTE, out[0]), np.float32(-60)))
    return np.maximum(out, np.float32(0), out=out)  # a second load can take away what the first added


def features(counts: NDArray[np.float32], click_rate: float) -> NDArray[np.float32]:
    """Turn the result of `as_of` into the features […, FEATURES] that the network reads, all of about unit size.

    They are the logs of both ages and, for each half-life, the logs of the impressions, of the clicks, and of the
    smoothed click rate relative to the overall `click_rate`.
    """
    out = np.empty((FEATURES, *counts.shape[1:]), np.float32)
    np.add(counts, 1, out=out[:WIDTH])
    np.minimum(out[:2], _MAX_AGE / MINUTE, out=out[:2])
    np.square(out[CLICKED] / (counts[SHOWN] * click_rate + 1), out=out[WIDTH:])  # the prior is worth one click
    return np.divide(np.log(out, out=out).transpose(*range(1, out.ndim), 0), 3, order="C", dtype=np.float32)


COLD_START_FEATURES = features(as_of(EMPTY, 0), 0)  # the features of an item that has had no events
DECAYING_FEATURES = np.concatenate(
    [[True, True], np.tile(np.isfinite(HALF_LIVES), 3)]
)  # the features that time alone changes
