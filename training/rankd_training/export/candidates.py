"""The hourly loop's candidates as bundles, so that the gate judges what would be served."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rankd.bundles.bundle import Bundle
from rankd.features.schema import Schema
from rankd_training.data.batches import Batches
from rankd_training.data.columns import Index
from rankd_training.data.samples import Samples
from rankd_training.evaluate.metrics import measure
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.gate import Scores
from rankd_training.fit.loop import Period
from rankd_training.fit.trainer import Trainer

_FITTED: Any = {"click_rate": True, "fields": {"__all__": {"edges", "scale"}}}


class AsBundles:
    def __init__(
        self,
        live: Bundle | None,
        draft: Path,
        facts: dict[str, Any],
        samples_for: Callable[[Schema], Samples],
        schema: Schema,
    ) -> None:
        """`facts` go into the manifest. `samples_for` gives the period's samples for another schema than `schema`."""
        self._live, self._draft, self._facts, self._samples_for, self._schema = live, draft, facts, samples_for, schema

    def live(self, samples: Samples, groups: Index) -> Scores | None:
        if (live := self._live) is None:
            return None
        if live.schema.model_dump(exclude=_FITTED) == self._schema.model_dump(exclude=_FITTED):
            return _scores(live, samples, groups)
        own, wanted = self._samples_for(live.schema), samples.column("serial")[samples.rows_of(groups)]
        theirs = np.flatnonzero(np.logical_or.reduceat(np.isin(own.column("serial"), wanted), own.starts[:-1]))
        scores = np.zeros(len(own.rows), np.float32)
        scores[own.column("serial")[own.rows_of(theirs)]] = _scores(live, own, theirs)
        return scores.take(wanted)

    def candidate(self, trainer: Trainer, period: Period, gate: Index) -> Scores:
        samples = period.samples
        rows = samples.rows[samples.rows_of(gate)].with_columns(score=np.nan_to_num(trainer.scores(gate)))
        metrics = {"test": {"all": measure(rows, requests=True)}}
        facts = self._facts | {"metrics": metrics, "probabilities": not samples.column("drawn").any()}
        return _scores(write_bundle(trainer, period.new, self._draft, facts), samples, gate)


def _scores(bundle: Bundle, samples: Samples, groups: Index) -> Scores:
    return Batches(samples, bundle.schema, bundle.vocabulary).score(groups, bundle.graph.scores, 256)
