"""Reading the journal's periods for training, each at a cost that does not grow with the periods before it."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
import polars as pl

from rankd.clock import HOUR
from rankd.features.parsing import parse
from rankd.features.schema import Field
from rankd_training.config import Config
from rankd_training.online.journal.clicks_only import feedback_of
from rankd_training.online.journal.compaction import RollingSnapshot, read_changes
from rankd_training.online.journal.files import JournalFiles, scan_entries
from rankd_training.online.journal.join import AuxiliaryLabel, PeriodSpan, join_period
from rankd_training.online.journal.source import JournalSource, decode_ranking_log


def earliest_needed(span_start: int, window: int) -> int:
    """Return the moment from which entries are read for a period, since a ranking comes before its impressions."""
    return span_start - max(HOUR, window)


class JournalReader:
    """Reads periods, most cheaply in time order. It keeps a snapshot of the store from shortly before the last one."""

    def __init__(self, files: JournalFiles, config: Config | None = None) -> None:
        self._files = files
        self._config = config
        self._snapshot = RollingSnapshot(files)

    def read_period(
        self, span: PeriodSpan, labels: Sequence[AuxiliaryLabel] = (), drew_negatives: bool | None = None
    ) -> tuple[JournalSource, Counter[str]]:
        """Return the source of a period's samples, and how many of its events had each attribution outcome.

        No reset may lie inside the period. `drew_negatives` says whether the model has so far learned from clicks with
        drawn negatives, and is None if it has learned nothing.
        """
        files, state = self._files, self._files.state
        reset = max((at for at in state.resets if at <= span.start), default=0)
        start = max(earliest_needed(span.carried_from, span.window), reset, state.start)
        self._snapshot.move_to(start)
        changes = read_changes(files, start, span.end + span.window)
        feedback = feedback_of(self._config, drew_negatives)
        joined = join_period(files, changes.filter(kind="event"), start, span, self._config, labels, feedback)
        entries = pl.concat([self._snapshot.entries, changes.filter(pl.col("at") < span.end)])
        return JournalSource(entries, state.counted, joined), joined.outcomes

    def save(self) -> None:
        """Write the reader's snapshot to the journal's folder, so that the next run can start from it."""
        self._snapshot.save()


def vector_size(files: JournalFiles, field: Field) -> int:
    """Return the commonest length among a vector field's latest values, or 0 if the journal has no value of it."""
    mentions_field = pl.col("data").str.contains(msgspec.json.encode(field.name).decode(), literal=True)
    for path in reversed(files.paths()):
        values = []
        for kind, data in scan_entries(path).filter(mentions_field).select("kind", "data").tail(100).collect().rows():
            if kind == "ranking":
                log = decode_ranking_log(data)
                values += [features.get(field.name) for features in (log.user, *log.candidates.values())]
            elif kind in ("user", "item"):
                values.append(msgspec.json.decode(data).get(field.name))
        sizes = np.isfinite(parse(field, values, strict=False)).sum(axis=1)
        if sizes.any():
            return int(np.bincount(sizes[sizes > 0]).argmax())
    return 0
