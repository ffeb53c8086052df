"""The gate's further rules for a fit to files. `gate.py` has the rules that every candidate must pass.

Comparing both models on the files' test rows is not enough. The live model may have learned those rows, and in a broken
export their labels are wrong, so that the better model would lose. So the fit is also compared with the earlier fit,
which is the one that the live model started from. Its record is the `baseline` in the code below.

"Quality" is AUC, or for a regression R² scaled to the same range, from 0.5 for chance to 1.
"""

import math
from typing import NamedTuple

import numpy as np

from rankd.bundles.manifest import FileFit, Manifest
from rankd.clock import HOUR
from rankd.features.schema import Head
from rankd.features.times import format_time
from rankd_training.evaluate.metrics import quality
from rankd_training.io.columns import Index
from rankd_training.online.gate import NOISE_LIMIT, Scores, Verdict, enough_to_judge, judge, too_few_rows
from rankd_training.online.label_checks import rate_is_anomalous
from rankd_training.samples.dataset import Samples

_CHANCE = 0.5
_QUALITY_TOLERANCE = 0.005  # on a large test set, another seed alone moves quality by more than its standard error


class HeldOutScores(NamedTuple):
    """Both models' heads [rows, H] on the test groups. The candidate scored each row before it learned it."""

    samples: Samples
    groups: Index
    candidate: Scores
    live: Scores | None  # None if the live model cannot read these files
    live_without_events: Scores | None  # the same with its counters and histories hidden


def judge_fit(fit: FileFit, scores: HeldOutScores, live: Manifest) -> Verdict:
    """Accept or reject a fit to files as the live model's replacement."""
    samples, groups = scores.samples, scores.groups
    baseline = _baseline_of(live)
    drawn = bool(samples.column("drawn").any())
    same_task = live.probabilities != drawn and live.features.heads[0] == samples.heads[0]

    rates_are_comparable = same_task and not drawn and 0 < baseline.click_rate < 1
    if rates_are_comparable and rate_is_anomalous(samples.labels, baseline.click_rate, baseline.rows):
        rates = f"its click rate is {fit.click_rate:.4f}, and the live model's {baseline.click_rate:.4f}"
        return Verdict("rejected", rates)
    if reason := _contradicts_live_model(scores, fit, baseline, live):
        return Verdict("rejected", reason)

    verdict = Verdict("published", "its test rows show nothing wrong")
    required_lift = 1.0  # the share of the baseline's lead over chance that the fit must reach
    unseen = (samples.times[groups] > (live.knows_until or live.created_at)) & samples.timed
    if scores.live is not None and enough_to_judge(samples, groups[unseen]):
        # Rows that are new to both models are the better evidence, and they may be harder than the baseline's were.
        rows = unseen.repeat(samples.sizes[groups])
        verdict = judge(samples, groups[unseen], scores.candidate[rows], scores.live[rows])
        required_lift = 0.5
    elif reason := too_few_rows(fit.rows, baseline.rows):
        return Verdict("rejected", reason)

    if reason := _falls_below_baseline(samples.heads[0], fit, baseline, required_lift if same_task else 0.25):
        return Verdict("rejected", reason)
    return verdict


def refuse_stale_fit(start: int, until: int, live: Manifest) -> Verdict | None:
    """Reject a fit whose rows, from `start` to `until`, end long before what the live model has learned.

    This applies only when the journal cannot fill that gap.
    """
    slack = max(HOUR, (until - start) // 100)
    if 0 < until < live.knows_until - slack:
        own_end, live_end = format_time(until), format_time(live.knows_until)
        return Verdict("rejected", f"its rows end at {own_end}, and the live model has learned until {live_end}")
    return None


def measure_fit(samples: Samples, test: Index, heads: Scores, until: int) -> FileFit:
    """Make the record of a fit. It travels in every later version's manifest, as the next fit's baseline."""
    head, labels = samples.heads[0], samples.targets[samples.rows_of(test)]
    return FileFit(
        quality=quality([head], labels, heads).get(head.name),
        noise=_standard_error(head, len(labels), float(labels[:, 0].mean())),
        click_rate=samples.labels.mean(),
        rows=len(samples.rows),
        until=until,
    )


def _contradicts_live_model(scores: HeldOutScores, fit: FileFit, baseline: FileFit, live: Manifest) -> str | None:
    """Return a reason if the live model fails on test rows that it has learned, or ranks the test rows backwards.

    That is the sign of wrong labels, which the new model may well have fitted. Counters and histories that are made of
    those labels would hide it, so the live model is also tested without them.
    """
    samples, head = scores.samples, scores.samples.heads[0]
    if head.regression or baseline.quality is None:
        return None
    labels = samples.targets[samples.rows_of(scores.groups)]
    has_learned_these_rows = live.learned_until is None and live.file_fit is not None and fit.until == baseline.until
    lift = baseline.quality - _CHANCE
    floors = (
        (scores.live, _CHANCE + lift / 2 if has_learned_these_rows else _CHANCE),
        (scores.live_without_events, _CHANCE - lift / 4),
    )
    for heads, floor in floors:
        if heads is not None and not np.isnan(heads[:, 0]).any():
            auc = quality([head], labels, heads).get(head.name, _CHANCE)
            if auc < floor - NOISE_LIMIT * fit.noise:
                return f"the files contradict the live model, whose AUC on their test rows is {auc:.4f}"
    return None


def _falls_below_baseline(head: Head, fit: FileFit, baseline: FileFit, required_lift: float) -> str | None:
    """Return a reason if the fit's test quality is clearly too low, or no better than chance where the baseline was."""
    if baseline.quality is None:
        return None
    expected = _CHANCE + required_lift * (baseline.quality - _CHANCE)
    reached = _CHANCE if fit.quality is None else fit.quality
    noise = math.hypot(fit.noise, baseline.noise)
    too_low = reached < expected - max(NOISE_LIMIT * noise, _QUALITY_TOLERANCE)
    lost_all_skill = reached < _CHANCE + fit.noise * 2 and baseline.quality > _CHANCE + NOISE_LIMIT * baseline.noise
    if too_low or (lost_all_skill and reached < baseline.quality - noise):
        measure = "test quality" if head.regression else "test AUC"
        return f"its {measure} is {reached:.4f}, and the live model's was {baseline.quality:.4f}"
    return None


def _baseline_of(live: Manifest) -> FileFit:
    """Return the record of the live model's fit to files.

    A model that did not start from files, or is of an earlier release, has none. Its own test metrics stand in.
    """
    if live.file_fit:
        return live.file_fit
    test, rate = live.metrics["test"]["all"], live.features.click_rate
    noise = _standard_error(live.features.heads[0], test.get("rows", 0), rate)
    return FileFit(quality=test.get("auc"), noise=noise, click_rate=rate, rows=max(1, live.learned_rows), until=0)


def _standard_error(head: Head, rows: int, click_rate: float) -> float:
    """Return the standard error of a useless model's quality. For AUC it is that of the Mann-Whitney statistic."""
    return 1 / math.sqrt(max(1, rows if head.regression else 12 * rows * click_rate * (1 - click_rate)))
