"""How the gate gets its scores: from the live bundle, and from each candidate, either exported or kept in memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rankd.bundles.bundle import Bundle
from rankd.features import user_counters
from rankd.features.counters import COLD_START_FEATURES
from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd_training.evaluate.report import measure_heads
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.trainer import Trainer
from rankd_training.io.columns import Index
from rankd_training.online.gate import Scores
from rankd_training.online.loop import OnlineLoop, Period
from rankd_training.online.model_snapshot import ModelSnapshot
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import Samples

# Two schemas that differ only in these fitted statistics can read the same samples.
_FITTED_STATISTICS: Any = {"click_rate": True, "fields": {"__all__": {"edges", "scale"}}}


class LiveScorer:
    """Scores a candidate's samples with the live bundle, which may read other features or have other heads."""

    def __init__(self, live: Bundle | None, samples_for: Callable[[Schema], Samples], schema: Schema) -> None:
        """`schema` is the candidate's, and `samples_for` builds the same rows for another schema."""
        self._live = live
        self._samples_for = samples_for
        self._schema = schema

    def __call__(self, samples: Samples, groups: Index, *, hide_events: bool = False) -> Scores | None:
        """Return [rows, H] for the candidate's heads, with NaN where the live model has no score.

        `hide_events` hides the counters and the histories, which are made of these samples' own labels.
        """
        live = self._live
        if live is None:
            return None
        if live.schema.model_dump(exclude=_FITTED_STATISTICS) == self._schema.model_dump(exclude=_FITTED_STATISTICS):
            return _bundle_scores(live, samples, groups, hide_events=hide_events)

        # Another schema groups the rows differently, so they are matched by their serial numbers.
        live_samples = self._samples_for(live.schema)
        wanted = samples.column("serial")[samples.rows_of(groups)]
        serials = live_samples.column("serial")
        live_groups = np.flatnonzero(np.logical_or.reduceat(np.isin(serials, wanted), live_samples.starts[:-1]))
        # The extra last column stays NaN. It stands for any head that the live model lacks.
        shape = max(len(live_samples.rows), len(samples.rows)), len(live_samples.heads) + 1
        by_serial = np.full(shape, np.nan, np.float32)
        scores = _bundle_scores(live, live_samples, live_groups, hide_events=hide_events)
        by_serial[serials[live_samples.rows_of(live_groups)], :-1] = scores
        live_columns = {(head.name, head.regression): k for k, head in enumerate(live_samples.heads)}
        columns = [live_columns.get((head.name, head.regression), -1) for head in samples.heads]
        return by_serial.take(wanted, 0).take(columns, 1)


class BundleCandidates:
    """Exports each candidate to a draft bundle and scores that, so that the gate judges what would be served."""

    def __init__(self, live: LiveScorer, loop: OnlineLoop, draft: Path, manifest_fields: dict[str, Any]) -> None:
        self._live = live
        self._loop = loop
        self._draft = draft
        self._manifest_fields = manifest_fields

    def score_live(self, samples: Samples, groups: Index) -> Scores | None:
        return self._live(samples, groups)

    def score_candidate(self, trainer: Trainer, period: Period, held_out: Index) -> Scores:
        samples = period.samples
        metrics = {"test": measure_heads(samples, samples.rows_of(held_out), np.nan_to_num(trainer.heads(held_out)))}
        manifest_fields = self._manifest_fields | lineage(self._loop) | {"metrics": metrics}
        bundle = write_bundle(trainer, period.new, self._draft, manifest_fields)
        return _bundle_scores(bundle, samples, held_out)


class InMemoryCandidates:
    """Keeps candidates in memory, where nothing is published. The last accepted one acts as the live model."""

    def __init__(self) -> None:
        self._accepted: ModelSnapshot | None = None
        self._candidate: ModelSnapshot | None = None

    def score_live(self, samples: Samples, groups: Index) -> Scores | None:
        return self._accepted.heads(samples, groups) if self._accepted else None

    def score_candidate(self, trainer: Trainer, period: Period, held_out: Index) -> Scores:
        self._candidate = ModelSnapshot(trainer)
        return self._candidate.heads(period.samples, held_out)

    def accept(self) -> None:
        """Make the latest candidate the live model."""
        self._accepted = self._candidate


class InMemoryCandidatesAgainstLive(InMemoryCandidates):
    """Keeps candidates in memory, and compares them with the live bundle."""

    def __init__(self, live: LiveScorer) -> None:
        super().__init__()
        self._live = live

    def score_live(self, samples: Samples, groups: Index) -> Scores | None:
        return self._live(samples, groups)


def lineage(loop: OnlineLoop) -> dict[str, Any]:
    """Return the manifest's fields that describe all that the model has learned so far."""
    state, schema = loop.state, loop.schema
    stored = {field.name for field in (*schema.side("user"), *schema.side("item"))} - {schema.user_id, schema.item_id}
    return {
        "probabilities": not state.drawn,
        "learned_rows": state.rows,
        "gate_from": state.gate_from,
        "file_fit": state.file_fit,
        "needs_load": bool(stored or schema.history_length or schema.counters),
    }


def _bundle_scores(bundle: Bundle, samples: Samples, groups: Index, *, hide_events: bool = False) -> Scores:
    def score(inputs: Inputs) -> Scores:
        return bundle.graph.heads(_without_events(inputs) if hide_events else inputs)

    return Batches(samples, bundle.schema, bundle.vocabulary).heads(groups, score, 256)


def _without_events(inputs: Inputs) -> Inputs:
    """Return the inputs with empty histories and empty counters."""
    hidden = {name: np.zeros_like(mask) for name, mask in inputs.items() if name.endswith(".mask")}
    hidden |= {name: np.zeros_like(inputs[name]) for name in user_counters.INPUTS if name in inputs}
    if (counters := inputs.get("item.counters")) is not None:
        hidden["item.counters"] = np.resize(COLD_START_FEATURES, counters.shape)
    return inputs | hidden
