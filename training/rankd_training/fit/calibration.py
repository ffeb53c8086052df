"""Platt scaling: a slope and an offset on the logit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PRIOR = 10.0  # pulls towards leaving the logit alone; it matters only when there are few rows
_FLATTEST = 0.05  # a slope of zero or less would undo the ranking


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def calibrate(
    logits: NDArray[Any],
    labels: NDArray[Any],
    weights: NDArray[Any],
    present: Sequence[float] = (1, 0),
    inertia: float = 0,
) -> tuple[float, float]:
    """The slope and the offset with the least log loss, by Newton's method with step halving.

    They are pulled towards the present ones, the more the greater `inertia` is.
    """
    x = np.stack([logits.astype(np.float64), np.ones(len(logits))], axis=1)
    neutral, prior = np.array(present, float), np.array([_PRIOR, _PRIOR / 10]) + inertia

    def loss(theta: NDArray[np.float64]) -> float:
        z = x @ theta
        return float(weights @ (np.logaddexp(0, z) - labels * z) + prior @ (theta - neutral) ** 2 / 2)

    theta = neutral
    for _ in range(30):
        p = sigmoid(x @ theta)
        gradient = x.T @ (weights * (p - labels)) + prior * (theta - neutral)
        hessian = (x.T * (weights * p * (1 - p))) @ x + np.diag(prior)
        step = np.linalg.solve(hessian, gradient)
        if theta[0] - step[0] < _FLATTEST:
            step[0] = theta[0] - _FLATTEST
            step[1] = (gradient[1] - hessian[1, 0] * step[0]) / hessian[1, 1]
        while loss(theta - step) > loss(theta) and np.abs(step).max() > 1e-9:
            step /= 2
        theta = theta - step
        if np.abs(step).max() < 1e-7:
            break
    return float(theta[0]), float(theta[1])


def rescale(
    outputs: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], present: Sequence[float], inertia: float = 0
) -> tuple[float, float]:
    """For a regression, by least squares. The present slope and offset count for some rows, as in `calibrate`."""
    x, prior = np.stack([outputs.astype(np.float64), np.ones(len(outputs))], axis=1), _PRIOR + inertia
    gram, moment = (x.T * weights) @ x + prior * np.eye(2), (x.T * weights) @ labels + prior * np.array(present)
    slope = max(np.linalg.solve(gram, moment)[0], _FLATTEST * present[0])
    return float(slope), float((moment[1] - gram[1, 0] * slope) / gram[1, 1])
