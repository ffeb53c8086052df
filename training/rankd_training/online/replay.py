"""The hourly loop over logged samples, in memory: each period is scored by the live model, and learned afterwards."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from rankd_training.config import Config
from rankd_training.io.columns import Index
from rankd_training.online.candidates import InMemoryCandidates
from rankd_training.online.gate import Scores
from rankd_training.online.loop import OnlineLoop, Period
from rankd_training.online.two_stages import LateLabels
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples
from rankd_training.samples.point_in_time import Times


class ReplayResult(NamedTuple):
    """What the replayed loop served and decided."""

    scores: Scores  # [rows, H], with NaN for the rows from before the first model
    outcomes: dict[str, int]  # how many periods had each outcome


def replay_periods(
    loop: OnlineLoop, samples: Samples, config: Config, every: int, learn_until: int | None, progress: Progress
) -> ReplayResult:
    """At the start of each period, learn the rows whose label window has just closed; then score the period's rows."""
    late_windows = config.late_windows()
    without_late_labels = samples.without([name for names in late_windows.values() for name in names])
    # These hold a period's number for each group: when it was shown, and when each of its label windows has closed.
    shown_in = samples.times // every
    closed_in = (samples.times + config.data.label_window) // every + 1
    late_closed_in = {window: (samples.times + window) // every + 1 for window in late_windows}
    numbers = np.unique(np.concatenate([shown_in, closed_in, *late_closed_in.values()]).clip(max=shown_in[-1]))

    scores = np.full(samples.targets.shape, np.nan, np.float32)
    outcomes = Counter[str]()
    candidates = InMemoryCandidates()
    carried = np.zeros(0, np.intp)
    with progress.bar("Replaying", len(samples.rows)) as advance:
        for number in numbers.tolist():
            closed = _groups_in(closed_in, number)
            late = []
            for window, names in late_windows.items():
                if len(groups := _groups_in(late_closed_in[window], number)):
                    late.append(LateLabels(samples, groups, names))
            if (len(closed) or late) and (learn_until is None or number * every <= learn_until):
                fit = loop.fit(Period(without_late_labels, closed, carried, late))
                verdict = loop.gate(fit, candidates)
                if verdict.outcome == "published":
                    candidates.accept()
                carried = fit.held_out.astype(np.intp)
                outcomes[verdict.outcome] += 1
            shown = _groups_in(shown_in, number)
            if (served := candidates.score_live(samples, shown)) is not None:
                scores[samples.rows_of(shown)] = served
            advance(int(samples.sizes[shown].sum()))
    return ReplayResult(scores, dict(outcomes))


def _groups_in(period_numbers: Times, number: int) -> Index:
    """Return the groups whose entry in the sorted `period_numbers` is `number`."""
    start, end = period_numbers.searchsorted([number, number + 1])
    return np.arange(start, end, dtype=np.intp)
