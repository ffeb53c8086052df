"""The hourly loop's candidates as bundles, so that the gate judges what would be served."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rankd.bundles.bundle import Bundle
from rankd.features.counters import UNCOUNTED
from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd_training.evaluate.report import measure_heads
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.trainer import Trainer
from rankd_training.io.columns import Index
from rankd_training.online.gate import Scores
from rankd_training.online.loop import OnlineLoop, Period
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import Samples

_FITTED: Any = {"click_rate": True, "fields": {"__all__": {"edges", "scale"}}}


class LiveScores:
    """The live bundle's heads on samples that were built for `schema`. `samples_for` builds them for another one."""

    def __init__(self, live: Bundle | None, samples_for: Callable[[Schema], Samples], schema: Schema) -> None:
        self._live, self._samples_for, self._schema = live, samples_for, schema

    def __call__(self, samples: Samples, groups: Index, *, blind: bool = False) -> Scores | None:
        """If `blind`, it gets no counters and no histories, which are made of these samples' own labels."""
        if (live := self._live) is None:
            return None
        if live.schema.model_dump(exclude=_FITTED) == self._schema.model_dump(exclude=_FITTED):
            return _scores(live, samples, groups, blind=blind)
        own, wanted = self._samples_for(live.schema), samples.column("serial")[samples.rows_of(groups)]
        theirs = np.flatnonzero(np.logical_or.reduceat(np.isin(own.column("serial"), wanted), own.starts[:-1]))
        # The last column is for a head that the live model lacks.
        heads = np.full((max(len(own.rows), len(samples.rows)), len(own.heads) + 1), np.nan, np.float32)
        heads[own.column("serial")[own.rows_of(theirs)], :-1] = _scores(live, own, theirs, blind=blind)
        kinds = [(head.name, head.regression) for head in own.heads]
        columns = [kinds.index(kind) if (kind := (h.name, h.regression)) in kinds else -1 for h in samples.heads]
        return heads.take(wanted, 0).take(columns, 1)


class BundleCandidates:
    def __init__(self, live: LiveScores, loop: OnlineLoop, draft: Path, facts: dict[str, Any]) -> None:
        """`facts` go into the manifest."""
        self._live, self._loop, self._draft, self._facts = live, loop, draft, facts

    def live(self, samples: Samples, groups: Index) -> Scores | None:
        return self._live(samples, groups)

    def candidate(self, trainer: Trainer, period: Period, gate: Index) -> Scores:
        samples = period.samples
        metrics = {"test": measure_heads(samples, samples.rows_of(gate), np.nan_to_num(trainer.heads(gate)))}
        facts = self._facts | lineage(self._loop) | {"metrics": metrics}
        return _scores(write_bundle(trainer, period.new, self._draft, facts), samples, gate)


def lineage(loop: OnlineLoop) -> dict[str, Any]:
    """What a manifest says of all that its model has learned."""
    standing, schema = loop.standing, loop.schema
    stored = {field.name for field in (*schema.side("user"), *schema.side("item"))} - {schema.user_id, schema.item_id}
    return {
        "probabilities": not standing.drawn,
        "learned_rows": standing.rows,
        "gate_from": standing.gate_from,
        "file_fit": standing.file_fit,
        "needs_load": bool(stored or schema.history_length or schema.counters),
    }


def _scores(bundle: Bundle, samples: Samples, groups: Index, *, blind: bool = False) -> Scores:
    def score(inputs: Inputs) -> Scores:
        return bundle.graph.heads(_without_events(inputs) if blind else inputs)

    return Batches(samples, bundle.schema, bundle.vocabulary).heads(groups, score, 256)


def _without_events(inputs: Inputs) -> Inputs:
    hidden = {name: np.zeros_like(mask) for name, mask in inputs.items() if name.endswith(".mask")}
    if (counters := inputs.get("item.counters")) is not None:
        hidden["item.counters"] = np.resize(UNCOUNTED, counters.shape)
    return inputs | hidden
