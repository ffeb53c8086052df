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
from rankd_training.evaluate.report import measure_heads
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
        heads = np.full((len(own.rows), len(own.heads) + 1), np.nan, np.float32)  # the last for a head that it lacks
        heads[own.column("serial")[own.rows_of(theirs)], :-1] = _scores(live, own, theirs)
        kinds = [(head.name, head.regression) for head in own.heads]
        columns = [kinds.index(kind) if (kind := (h.name, h.regression)) in kinds else -1 for h in samples.heads]
        return heads.take(wanted, 0).take(columns, 1)

    def candidate(self, trainer: Trainer, period: Period, gate: Index) -> Scores:
        samples = period.samples
        metrics = {"test": measure_heads(samples, samples.rows_of(gate), np.nan_to_num(trainer.heads(gate)))}
        facts = self._facts | {"metrics": metrics, "probabilities": not samples.column("drawn").any()}
        return _scores(write_bundle(trainer, period.new, self._draft, facts), samples, gate)


def _scores(bundle: Bundle, samples: Samples, groups: Index) -> Scores:
    return Batches(samples, bundle.schema, bundle.vocabulary).heads(groups, bundle.graph.heads, 256)
