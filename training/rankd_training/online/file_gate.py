"""The gate for a fit to files: whether it may replace the live model.

Comparing both models on the files' test rows is not enough. The live model may have learned those rows, and in a broken
export their labels are wrong, so that the better model would lose. So the fit is also held against the record of the
fit that the live model started from.
"""

import math
from typing import NamedTuple

import numpy as np

from rankd.bundles.manifest import FileFit, Manifest
from rankd.features.schema import Head
from rankd_training.evaluate.metrics import quality
from rankd_training.io.columns import Index
from rankd_training.online.gate import NOISE, Scores, Verdict, can_tell, judge, rate_is_absurd
from rankd_training.samples.dataset import Samples

ENOUGH_ROWS = 50_000  # for a refit to be a candidate, however many the live model has learned
_CHANCE = 0.5
_TOLERANCE = 0.005  # of quality; on a large test set, another seed alone moves it by more than its standard error


class HeldOutScores(NamedTuple):
    """Both models' heads [rows, H] on the test groups. The candidate scored each row before it learned it."""

    samples: Samples
    groups: Index
    candidate: Scores
    live: Scores | None = None  # None if it cannot read these files
    blind: Scores | None = None  # the live model's without counters and histories


def measure_fit(samples: Samples, test: Index, heads: Scores, until: int) -> FileFit:
    head, labels = samples.heads[0], samples.targets[samples.rows_of(test)]
    found, noise = quality([head], labels, heads).get(head.name), _noise(head, len(labels), float(labels[:, 0].mean()))
    return FileFit(quality=found, noise=noise, click_rate=samples.labels.mean(), rows=len(samples.rows), until=until)


def judge_fit(fit: FileFit, contest: HeldOutScores, live: Manifest) -> Verdict:
    samples, groups, candidate, theirs, _ = contest
    before, drawn = _record_of(live), bool(samples.column("drawn").any())
    alike = live.probabilities != drawn and live.features.heads[0] == samples.heads[0]
    if (
        alike
        and not drawn
        and 0 < before.click_rate < 1
        and rate_is_absurd(samples.labels, before.click_rate, before.rows)
    ):
        return Verdict(
            "rejected", f"its click rate is {fit.click_rate:.4f}, and the live model's {before.click_rate:.4f}"
        )
    if reason := _contradiction(contest, fit, before, live):
        return Verdict("rejected", reason)
    verdict, kept_share = Verdict("published", "its test rows show nothing wrong"), 1.0
    unseen = (samples.times[groups] > (live.knows_until or live.created_at)) & samples.timed
    rows = unseen.repeat(samples.sizes[groups])
    if theirs is not None and can_tell(samples.heads[0], samples.targets[samples.rows_of(groups[unseen]), 0]):
        # Rows that are new to both are the better evidence. They may be harder ones than the earlier fit was tested on.
        verdict, kept_share = judge(samples, groups[unseen], candidate[rows], theirs[rows]), 0.5
    elif fit.rows < min(before.rows // 2, ENOUGH_ROWS):
        return Verdict("rejected", f"it has learned {fit.rows:,} rows, and the live model {before.rows:,}")
    if before.quality is not None:
        expected = _CHANCE + (kept_share if alike else 0.25) * (before.quality - _CHANCE)
        own, noise = _CHANCE if fit.quality is None else fit.quality, math.hypot(fit.noise, before.noise)
        no_skill = own < _CHANCE + fit.noise * 2 and before.quality > _CHANCE + NOISE * before.noise
        if own < expected - max(NOISE * noise, _TOLERANCE) or (no_skill and own < before.quality - noise):
            name = "test quality" if samples.heads[0].regression else "test AUC"
            return Verdict("rejected", f"its {name} is {own:.4f}, and the live model's was {before.quality:.4f}")
    return verdict


def _contradiction(contest: HeldOutScores, fit: FileFit, before: FileFit, live: Manifest) -> str | None:
    """A model can fit wrong labels well. The live model then fails on rows that it knows, or ranks them backwards.

    Counters that are made of wrong labels would hide that, so it ranks without them too.
    """
    samples, head = contest.samples, contest.samples.heads[0]
    if head.regression or before.quality is None:
        return None
    known = live.learned_until is None and live.file_fit is not None and fit.until == before.until
    lift = before.quality - _CHANCE
    for scores, least in ((contest.live, _CHANCE + known * lift / 2), (contest.blind, _CHANCE - lift / 4)):
        if scores is not None and not np.isnan(scores[:, 0]).any():
            found = quality([head], samples.targets[samples.rows_of(contest.groups)], scores).get(head.name, _CHANCE)
            if found < least - NOISE * fit.noise:
                return f"the files contradict the live model, whose AUC on their test rows is {found:.4f}"
    return None


def _record_of(live: Manifest) -> FileFit:
    """A model that did not start from files, or is of an earlier release, has only its own test rows."""
    if live.file_fit:
        return live.file_fit
    test, rate = live.metrics["test"]["all"], live.features.click_rate
    noise = _noise(live.features.heads[0], test.get("rows", 0), rate)
    return FileFit(quality=test.get("auc"), noise=noise, click_rate=rate, rows=max(1, live.learned_rows), until=0)


def _noise(head: Head, rows: int, click_rate: float) -> float:
    """The standard error of a useless model's quality. For AUC it is that of the Mann-Whitney statistic."""
    return 1 / math.sqrt(max(1, rows if head.regression else 12 * rows * click_rate * (1 - click_rate)))
