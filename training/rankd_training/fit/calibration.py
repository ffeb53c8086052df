"""Calibration by Platt scaling, which fits a slope and an offset to a head's logit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PRIOR = 10.0  # the pull towards the current slope and offset, which matters only when there are few rows
_MIN_SLOPE = 0.05  # a slope of zero or less would undo the ranking


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def calibrate(
    logits: NDArray[Any],
    labels: NDArray[Any],
    weights: NDArray[Any],
    current: Sequence[float] = (1, 0),
    inertia: float = 0,
) -> tuple[float, float]:
    """Return the slope and the offset with the least log loss, found by Newton's method with step halving.

    They are pulled towards the `current` ones, and the more strongly the greater `inertia` is.
    """
    x = np.stack([logits.astype(np.float64), np.ones(len(logits))], axis=1)
    start = np.array(current, float)
    prior = np.array([_PRIOR, _PRIOR / 10]) + inertia

    def loss(theta: NDArray[np.float64]) -> float:
        z = x @ theta
        return float(weights @ (np.logaddexp(0, z) - labels * z) + prior @ (theta - start) ** 2 / 2)

    theta = start
    for _ in range(30):
        p = sigmoid(x @ theta)
        gradient = x.T @ (weights * (p - labels)) + prior * (theta - start)
        hessian = (x.T * (weights * p * (1 - p))) @ x + np.diag(prior)
        step = np.linalg.solve(hessian, gradient)
        if theta[0] - step[0] < _MIN_SLOPE:
            step[0] = theta[0] - _MIN_SLOPE
            step[1] = (gradient[1] - hessian[1, 0] * step[0]) / hessian[1, 1]
        while loss(theta - step) > loss(theta) and np.abs(step).max() > 1e-9:
            step /= 2
        theta = theta - step
        if np.abs(step).max() < 1e-7:
            break
    return float(theta[0]), float(theta[1])


def calibrate_regression(
    outputs: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], current: Sequence[float], inertia: float = 0
) -> tuple[float, float]:
    """Return the slope and the offset with the least squared error, pulled towards `current` as in `calibrate`."""
    x = np.stack([outputs.astype(np.float64), np.ones(len(outputs))], axis=1)
    prior = _PRIOR + inertia
    gram = (x.T * weights) @ x + prior * np.eye(2)
    moment = (x.T * weights) @ labels + prior * np.array(current)
    slope = max(np.linalg.solve(gram, moment)[0], _MIN_SLOPE * current[0])
    return float(slope), float((moment[1] - gram[1, 0] * slope) / gram[1, 1])
