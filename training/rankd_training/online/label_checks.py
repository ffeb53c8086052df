"""Data validation before the fit: labels that look like a logging fault are set aside and not learned.

These checks refuse data. Versions are refused in `gate.py`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd_training.io.columns import Index
from rankd_training.online.gate import Verdict
from rankd_training.online.loop_state import LoopState
from rankd_training.online.two_stages import LateLabels
from rankd_training.samples.dataset import Samples

_ANOMALOUS_ODDS_RATIO = 2.0
_ANOMALOUS_STANDARD_ERRORS = 5.0
_SHIFT_PATIENCE = 3  # after so many periods are set aside in a row, a shifted rate is the new normal
_OUTAGE_PATIENCE = 24  # the same where nearly all rows have one label, which is more likely an outage


def rate_is_anomalous(labels: NDArray[Any], normal: float, normal_rows: float) -> bool:
    """Whether the odds of a click are off by a factor of two from the normal rate's, and far beyond chance.

    Chance covers both these rows and the `normal_rows` that the normal rate was estimated from.
    """
    clicks, rows = float(labels.sum()), len(labels)
    odds_ratio = (clicks + 0.5) / (rows - clicks + 0.5) * (1 - normal) / normal
    variance = rows * normal * (1 - normal) * (1 + rows / normal_rows)
    beyond_chance = abs(clicks - rows * normal) > _ANOMALOUS_STANDARD_ERRORS * np.sqrt(variance)
    return bool(beyond_chance and not 1 / _ANOMALOUS_ODDS_RATIO < odds_ratio < _ANOMALOUS_ODDS_RATIO)


def smoothed_rate(labels: NDArray[Any]) -> float:
    """Return the share of positive labels, smoothed so that it is never 0 or 1."""
    return float((labels.sum() + 0.5) / (len(labels) + 1))


def check_period(state: LoopState, samples: Samples, groups: Index) -> Verdict | None:
    """Return why a period's rows must not be learned. If they may be, update the normal click rate and return None."""
    if not len(groups):
        return Verdict("empty", "nothing was shown")
    rows = samples.rows_of(groups)
    labels = samples.labels[rows]
    drawn = bool(samples.column("drawn")[rows].any())
    # A rate among sampled negatives says nothing about the real impressions that have now begun to come.
    normal = None if state.drawn and not drawn else state.normal_rate

    if normal is None:
        main = samples.targets[rows, 0]
        if main.min() == main.max():
            return Verdict("set_aside", f"all {len(labels)} rows have the label {main[0]:g}")
    elif _looks_broken(state, samples, labels, normal, drawn=drawn):
        state.set_aside += 1
        outage = not drawn and not normal / 20 < labels.mean() < 1 - (1 - normal) / 20
        if state.set_aside <= (_OUTAGE_PATIENCE if outage else _SHIFT_PATIENCE) or labels.min() == labels.max():
            if drawn and not state.drawn:
                return Verdict("set_aside", "clicks came without impressions")
            return Verdict("set_aside", f"its click rate is {labels.mean():.4f}, and the normal one {normal:.4f}")
        normal = None  # the shift has lasted, so the normal rate starts again from this period

    # The normal rate is a running mean over about five periods, or over 200 clicks if that is more.
    remembered = 0 if normal is None else min(state.normal_rows, max(4 * len(labels), 200 / normal))
    state.normal_rows = remembered + len(labels)
    share = len(labels) / state.normal_rows
    state.normal_rate = share * smoothed_rate(labels) + (1 - share) * (normal or 0)
    state.drawn = drawn
    state.set_aside = 0
    return None


def _looks_broken(state: LoopState, samples: Samples, labels: NDArray[Any], normal: float, *, drawn: bool) -> bool:
    if samples.heads[0].regression and normal > 0.9 and labels.all():
        return False  # with a label such as a rating, every row has a value
    lost_impressions = not state.drawn and (drawn or bool(labels.all()))
    return lost_impressions or rate_is_anomalous(labels, normal, state.normal_rows)


def without_anomalous_labels(state: LoopState, late: LateLabels) -> LateLabels:
    """Drop the late labels whose rate is anomalous, as when their events have stopped, and note the others' rates.

    The gate cannot catch such a fault, because its held-out rows are too new to have these labels.
    """
    if not len(late.groups):
        return late._replace(labels=[])
    sound = []
    head_names = [head.name for head in late.samples.heads]
    for name in late.labels:
        values = late.samples.targets[late.samples.rows_of(late.groups), head_names.index(name)]
        labels = (values[~np.isnan(values)] != 0).astype(np.float32)
        normal, normal_rows, set_aside = state.late.get(name, (0, 0, 0))
        patience = _SHIFT_PATIENCE if labels.any() else _OUTAGE_PATIENCE
        if normal_rows and rate_is_anomalous(labels, normal, normal_rows) and set_aside < patience:
            state.late[name] = normal, normal_rows, set_aside + 1
        elif len(labels):
            state.late[name] = smoothed_rate(labels), len(labels), 0
            sound.append(name)
    return late._replace(labels=sound)
