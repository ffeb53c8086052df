"""The gate, where a new version is refused. Whatever would replace the live model is judged by the rules here.

The candidate and the live model both score held-out rows that neither has learned. The candidate is refused if:

- it gives NaN (`judge`, `DIVERGED`);
- a head's calibration is broken, or its loss is worse than the live model's beyond noise (`judge`);
- it is a refit whose files were rejected, and live traffic has not cleared it yet (`refuse_doubted_refit`);
- it is a refit that is still catching up with the live model (`why_not_a_candidate_yet`).

A fit to files, by `rankd train` or in a refit, must also pass the further rules in `gate_for_files.py`.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.bundles.manifest import Manifest
from rankd.features.schema import Head
from rankd.registry.training_status import Outcome
from rankd_training.evaluate.metrics import losses
from rankd_training.io.columns import Index
from rankd_training.samples.dataset import Samples
from rankd_training.samples.requests import at_or_after

Scores = NDArray[np.float32]
HoldoutStart = tuple[int, str]  # the first held-out request's time, and its name, which orders requests of one moment

NOISE_LIMIT = 3.0  # a difference of up to so many standard errors counts as noise
_FEWEST_CLICKS = 50  # a comparison needs so many rows with a click, and as many without one
_CALIBRATION_LIMIT = 1.5  # expected clicks may be off by up to this factor
_ENOUGH_ROWS = 50_000  # a refit that has learned so many is a candidate, however many the live model has learned


class Verdict(NamedTuple):
    """What became of a period or of a fit to files. Only "published" lets a candidate replace the live model."""

    outcome: Outcome
    reason: str


DIVERGED = Verdict("rejected", "training gave NaN")
NO_LIVE_MODEL = Verdict("published", "there was no live model to compare it with")


def judge(samples: Samples, groups: Index, candidate: Scores, live: Scores | None) -> Verdict:
    """Accept or reject a candidate, given both models' heads [rows, H] on held-out groups. Any head can reject it."""
    if not np.isfinite(candidate).all():
        return Verdict("rejected", "it gives NaN scores")
    if live is None:
        return NO_LIVE_MODEL
    rows = samples.rows_of(groups)
    verdicts = []
    for k, head in enumerate(samples.heads):
        known = ~np.isnan(samples.targets[rows, k] + live[:, k])  # the label is in, and the live model has this head
        verdict = _judge_head(samples, rows[known], k, candidate[known, k], live[known, k])
        verdicts.append(verdict._replace(reason=f"for {head.name}, {verdict.reason}") if k else verdict)
    return next((verdict for verdict in verdicts if verdict.outcome == "rejected"), verdicts[0])


def _judge_head(samples: Samples, rows: Index, k: int, candidate: Scores, live: Scores) -> Verdict:
    head, labels, weights = samples.heads[k], samples.targets[rows, k], samples.weights[rows]
    requests = np.unique(samples.column("request")[rows], return_inverse=True)[1]

    def z_score(differences: NDArray[Any]) -> float:
        """Return how many standard errors their sum is from 0. A request's rows are correlated, so it counts once."""
        sums = np.bincount(requests, differences * weights)
        return float(sums.mean() * np.sqrt(len(sums)) / (sums.std() + 1e-12))

    if not _has_enough_clicks(head, labels):
        clicks = np.count_nonzero(labels)
        return Verdict("published", f"{clicks} clicks in the gate's {len(labels)} rows are too few to tell")

    ratio = float(weights @ candidate) / max(float(weights @ labels), 1e-12)
    calibrated = head.regression or 1 / _CALIBRATION_LIMIT < ratio < _CALIBRATION_LIMIT
    if not calibrated and abs(z_score(candidate - labels)) > NOISE_LIMIT:
        return Verdict("rejected", f"its calibration is broken: it expects {ratio:.2f} times the clicks that came")

    new, old = losses(head, labels, candidate), losses(head, labels, live)
    measure = "squared error" if head.regression else "log loss"
    new_mean, old_mean = np.average(new, weights=weights), np.average(old, weights=weights)
    comparison = f"its {measure} is {new_mean:.4f} and the live model's {old_mean:.4f}"
    if z_score(new - old) > NOISE_LIMIT:
        return Verdict("rejected", f"{comparison}, which is worse beyond noise")
    return Verdict("published", comparison)


class GateEvidence(NamedTuple):
    """A refit's losses minus the live model's, summed over the held-out rows of several periods."""

    clicks: int = 0
    excess: float = 0
    variance: float = 0

    def plus(self, samples: Samples, groups: Index, candidate: Scores, live: Scores) -> GateEvidence:
        """Return the sums with one more period's held-out groups."""
        head, labels = samples.heads[0], samples.targets[samples.rows_of(groups), 0]
        excess = np.nan_to_num(losses(head, labels, candidate[:, 0]) - losses(head, labels, live[:, 0]))
        return GateEvidence(
            self.clicks + int(np.count_nonzero(labels)),
            self.excess + float(excess.sum()),
            self.variance + float(excess @ excess),
        )

    def for_next_period(self) -> GateEvidence:
        """Keep evidence that was too little to judge by. Drop any that went against the refit, which still learns."""
        return self if self.clicks < _FEWEST_CLICKS else GateEvidence()


def refuse_doubted_refit(doubt: str, evidence: GateEvidence) -> Verdict | None:
    """Reject a refit whose files were rejected, until enough clicks show it to be no worse than the live model."""
    if evidence.clicks >= _FEWEST_CLICKS and evidence.excess <= evidence.variance**0.5:
        return None
    return Verdict("rejected", f"{doubt}, and the live traffic has not cleared it yet")


def why_not_a_candidate_yet(live: Manifest, learned_rows: int, *, is_behind: bool) -> str | None:
    """Return why a refit must go on catching up before it is compared with the live model, or None.

    A quiet period has too few clicks for `judge`, which would let a model through that has learned next to nothing.
    """
    if is_behind:
        return "the live model is newer"
    return too_few_rows(learned_rows, live.learned_rows)


def too_few_rows(learned_rows: int, live_rows: int) -> str | None:
    """Return a reason if a model has learned too few rows to replace the live one without a comparison."""
    if learned_rows < min(live_rows // 2, _ENOUGH_ROWS):
        return f"it has learned {learned_rows:,} rows, and the live model {live_rows:,}"
    return None


def hold_out(
    samples: Samples, groups: Index, since: HoldoutStart | None, *, widen: bool
) -> tuple[NDArray[np.bool_], HoldoutStart | None]:
    """Choose the gate's rows: the latest tenth, but none before `since`. Returns a mask over `groups`, and its start.

    They must be the latest, because a later row's counters and history would leak their clicks. With `widen`, up to
    half of the rows are taken if a tenth has too few clicks.
    """
    frame = pl.DataFrame({"time": samples.times[groups], "name": samples.names.gather(groups).cast(pl.String)})
    requests = (
        frame.with_columns(rows=samples.sizes[groups])
        .group_by("time", "name")
        .agg(pl.sum("rows"))
        .sort("time", "name", descending=True)
        .with_columns(share=pl.col("rows").cum_sum() / pl.sum("rows"))
        .filter(at_or_after(since) if since else True)
    )
    held, start = np.zeros(len(groups), bool), None
    for share in (0.1, 0.25, 0.5) if widen else (0.1,):
        latest = requests.filter(pl.col("share") <= share)
        if len(latest):
            start = latest["time"][-1], latest["name"][-1]
            held = frame.select(at_or_after(start)).to_series().to_numpy()
            if enough_to_judge(samples, groups[held]):
                break
    return held, start


def enough_to_judge(samples: Samples, groups: Index) -> bool:
    """Whether these groups have enough clicks to compare two models on the main label."""
    return _has_enough_clicks(samples.heads[0], samples.targets[samples.rows_of(groups), 0])


def _has_enough_clicks(head: Head, labels: NDArray[Any]) -> bool:
    if head.regression:
        return bool(np.count_nonzero(labels) >= 2 * _FEWEST_CLICKS)
    return bool(_FEWEST_CLICKS <= labels.sum() <= len(labels) - _FEWEST_CLICKS)
