"""Counters of impressions and clicks: their state, how two states add up, and the features that a state gives.

Counts decay exponentially, so a state has a fixed size and the order of events does not matter.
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
States = NDArray[np.float64]  # […, WIDTH]: latest event, first event, impressions and clicks as of the latest event

HALF_LIVES = 10 * MINUTE, HOUR, 6 * HOUR, 2 * DAY, np.inf
LABEL = "label:"  # among the names of counted fields, this and a further label
LIFE = 90 * DAY  # a counter is forgotten this long after it last changed
_H = len(HALF_LIVES)
WIDTH, FEATURES = 2 + 2 * _H, 2 + 3 * _H
EMPTY = np.array([-1e18, 1e18, *[0.0] * 2 * _H])
SHOWN, CLICKED = slice(2, 2 + _H), slice(2 + _H, None)

_RATES = np.tile(-np.log(2) / np.array(HALF_LIVES), 2)
_RATES_A_MINUTE = (_RATES * MINUTE).astype(np.float32)
_OLDEST = 30 * DAY


def item_counters(keys: Iterable[str | None], name: str = "") -> Ids:
    """The id of each item's own counter, or of that for a label. That of a field's value is the value's FeatureID."""
    return np.array(feature_ids(repeat(name), list(keys)), np.uint64)


def counted_type(name: str) -> str:
    """The events that a counter sets against the impressions."""
    return name.removeprefix(LABEL) if name.startswith(LABEL) else CLICK


def of_events(times: NDArray[Any], clicked: NDArray[np.bool_]) -> States:
    states = np.empty((len(times), WIDTH))
    states[:, :2], states[:, SHOWN], states[:, CLICKED] = times[:, None], ~clicked[:, None], clicked[:, None]
    return states


def _counts_at(states: States, now: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(states[..., 2:] * np.exp((now - states[..., :1]) * _RATES))


def add(a: States, b: States) -> States:
    latest = np.maximum(a[:, :1], b[:, :1])
    return np.hstack([latest, np.minimum(a[:, 1:2], b[:, 1:2]), _counts_at(a, latest) + _counts_at(b, latest)])


def redated(states: States, limit: int, now: int) -> States:
    """A time after `limit` becomes `now`. Left alone, it would stop all decay and make new events count for nothing."""
    return np.hstack([np.where((states[:, :1] > limit) & (states[:, :2] > now), now, states[:, :2]), states[:, 2:]])


def negated(states: States) -> States:
    return np.hstack([states[:, :2], -states[:, 2:]])


def sum_runs(states: States, starts: NDArray[np.intp]) -> States:
    """The sum of each run of states."""
    if not len(states):
        return states
    latest, first = np.maximum.reduceat(states[:, :1], starts), np.minimum.reduceat(states[:, 1:2], starts)
    counts = _counts_at(states, latest.repeat(np.diff(starts, append=len(states)), axis=0))
    return np.hstack([latest, first, np.add.reduceat(counts, starts)])


def totals(ids: Ids, states: States) -> tuple[Ids, States]:
    """The distinct ids but MISSING_ID, and the sum of each one's states."""
    order = np.argsort(ids, kind="stable")[len(ids) - np.count_nonzero(ids) :]
    distinct, starts = np.unique(ids[order], return_index=True)
    return distinct, sum_runs(states[order], starts)


def as_of(states: States, now: Any) -> NDArray[np.float32]:
    """[WIDTH, …]: the minutes since the latest and since the first event, and then the counts at that moment.

    The short axis goes first, since numpy is slow along a last axis of a few values.
    """
    states = states.transpose(-1, *range(states.ndim - 1))
    out = states.astype(np.float32, order="C")
    np.maximum((now - states[:2]) / MINUTE, 0, out=out[:2], casting="same_kind")
    out[2:] *= np.exp(np.maximum(np.multiply.outer(_RATES_A_MINUTE, out[0]), np.float32(-60)))
    return np.maximum(out, np.float32(0), out=out)  # a second load can take away what the first added


def features(counts: NDArray[np.float32], click_rate: float) -> NDArray[np.float32]:
    """[…, FEATURES], all of about unit size, from `as_of`.

    The logs of both times; and for each horizon, of impressions, clicks, and the smoothed rate over the usual one.
    """
    out = np.empty((FEATURES, *counts.shape[1:]), np.float32)
    np.add(counts, 1, out=out[:WIDTH])
    np.minimum(out[:2], _OLDEST / MINUTE, out=out[:2])
    np.square(out[2 + _H : WIDTH] / (counts[SHOWN] * click_rate + 1), out=out[WIDTH:])  # the prior is worth one click
    return np.divide(np.log(out, out=out).transpose(*range(1, out.ndim), 0), 3, order="C", dtype=np.float32)


UNCOUNTED = features(as_of(EMPTY, 0), 0)
FADING = np.concatenate([[True, True], np.tile(np.isfinite(HALF_LIVES), 3)])  # the features that time alone changes
