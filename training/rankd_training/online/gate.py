"""Whether a period's rows can be trusted, and whether a candidate may replace the live model."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.features.schema import Head
from rankd.registry.training_status import Outcome
from rankd_training.evaluate.metrics import losses
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples
from rankd_training.samples.requests import from_boundary

Scores = NDArray[np.float32]
Boundary = tuple[int, str]  # a request's time and name; the name orders the requests of one moment

FEWEST_CLICKS = 50  # and as many rows without one
NOISE = 3.0  # standard errors
_CALIBRATION = 1.5
_ABSURD_RATE, _ABSURD_NOISE = 2.0, 5.0


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


def can_tell(head: Head, labels: NDArray[Any]) -> bool:
    if head.regression:
        return bool(np.count_nonzero(labels) >= 2 * FEWEST_CLICKS)
    return bool(FEWEST_CLICKS <= labels.sum() <= len(labels) - FEWEST_CLICKS)


class GateEvidence(NamedTuple):
    """A candidate's losses less the live model's, summed over the gate rows of several periods."""

    clicks: int = 0
    excess: float = 0
    variance: float = 0

    def adding(self, samples: Samples, groups: Index, candidate: Scores, live: Scores) -> GateEvidence:
        head, labels = samples.heads[0], samples.targets[samples.rows_of(groups), 0]
        excess = np.nan_to_num(losses(head, labels, candidate[:, 0]) - losses(head, labels, live[:, 0]))
        own = int(np.count_nonzero(labels)), float(excess.sum()), float(excess @ excess)
        return GateEvidence(self.clicks + own[0], self.excess + own[1], self.variance + own[2])

    @property
    def clears(self) -> bool:
        """Whether there is enough to tell, and the candidate is not worse."""
        return bool(self.clicks >= FEWEST_CLICKS and self.excess <= self.variance**0.5)


def hold_out(
    samples: Samples, groups: Index, since: Boundary | None, *, widen: bool
) -> tuple[NDArray[np.bool_], Boundary | None]:
    """Which groups are the gate's, and where they begin: the latest tenth of the rows, but none before `since`.

    They are the latest, because a later row's counters and history would hold their clicks. With `widen`, up to half of
    the rows are taken if a tenth has too few clicks to tell.
    """
    frame = pl.DataFrame({"time": samples.times[groups], "name": samples.names.gather(groups).cast(pl.String)})
    requests = frame.with_columns(rows=samples.sizes[groups]).group_by("time", "name").agg(pl.sum("rows"))
    requests = requests.sort("time", "name", descending=True).with_columns(
        share=pl.col("rows").cum_sum() / pl.sum("rows")
    )
    requests = requests.filter(from_boundary(since) if since else True)
    held, boundary = np.zeros(len(groups), bool), None
    for share in (0.1, 0.25, 0.5) if widen else (0.1,):
        if len(latest := requests.filter(pl.col("share") <= share)):
            boundary = latest["time"][-1], latest["name"][-1]
            held = frame.select(from_boundary(boundary)).to_series().to_numpy()
            if can_tell(samples.heads[0], samples.targets[samples.rows_of(groups[held]), 0]):
                break
    return held, boundary


def rate_is_absurd(labels: NDArray[Any], normal: float, normal_rows: float) -> bool:
    """The odds of a click are off by a factor of two, and far beyond chance, in these rows or in the normal ones."""
    clicks, rows = float(labels.sum()), len(labels)
    ratio = (clicks + 0.5) / (rows - clicks + 0.5) * (1 - normal) / normal
    variance = rows * normal * (1 - normal) * (1 + rows / normal_rows)
    beyond_chance = abs(clicks - rows * normal) > _ABSURD_NOISE * np.sqrt(variance)
    return bool(beyond_chance and not 1 / _ABSURD_RATE < ratio < _ABSURD_RATE)


def judge(samples: Samples, groups: Index, candidate: Scores, live: Scores | None) -> Verdict:
    """From each model's heads [rows, H] on the groups' rows, which neither has learned. Any head can reject it."""
    if not np.isfinite(candidate).all():
        return Verdict("rejected", "it gives NaN scores")
    if live is None:
        return Verdict("published", "there was no live model to compare it with")
    rows, verdicts = samples.rows_of(groups), []
    for k, head in enumerate(samples.heads):
        known = ~np.isnan(samples.targets[rows, k] + live[:, k])
        verdict = _judge_head(samples, rows[known], k, candidate[known, k], live[known, k])
        verdicts.append(verdict._replace(reason=f"for {head.name}, {verdict.reason}") if k else verdict)
    return next((verdict for verdict in verdicts if verdict.outcome == "rejected"), verdicts[0])


def _judge_head(samples: Samples, rows: Index, k: int, candidate: Scores, live: Scores) -> Verdict:
    head, labels, weights = samples.heads[k], samples.targets[rows, k], samples.weights[rows]
    requests = np.unique(samples.column("request")[rows], return_inverse=True)[1]

    def errors(differences: NDArray[Any]) -> float:
        """How many standard errors their sum is from 0. A request's rows are not independent, so it counts as one."""
        sums = np.bincount(requests, differences * weights)
        return float(sums.mean() * np.sqrt(len(sums)) / (sums.std() + 1e-12))

    if not can_tell(head, labels):
        clicks = np.count_nonzero(labels)
        return Verdict("published", f"{clicks} clicks in the gate's {len(labels)} rows are too few to tell")
    ratio = float(weights @ candidate) / max(float(weights @ labels), 1e-12)
    if not (head.regression or 1 / _CALIBRATION < ratio < _CALIBRATION) and abs(errors(candidate - labels)) > NOISE:
        return Verdict("rejected", f"its calibration is broken: it expects {ratio:.2f} times the clicks that came")
    new, old = losses(head, labels, candidate), losses(head, labels, live)
    reason = "its {} is {:.4f} and the live model's {:.4f}".format(
        "squared error" if head.regression else "log loss", *(np.average(x, None, weights) for x in (new, old))
    )
    return (
        Verdict("rejected", f"{reason}, a fall beyond noise")
        if errors(new - old) > NOISE
        else Verdict("published", reason)
    )
