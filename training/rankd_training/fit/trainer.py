"""A model in training: its networks, its embedding table, and one pass over some rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd_training.data.batches import Batch, Batches
from rankd_training.data.columns import Index
from rankd_training.data.samples import Samples
from rankd_training.data.statistics import count_ids
from rankd_training.fit.calibration import calibrate
from rankd_training.fit.dropout import Dropout
from rankd_training.fit.stage import POSITIONS, Stage, Targets, tensors
from rankd_training.fit.table import EmbeddingTable
from rankd_training.models.network import NetworkConfig
from rankd_training.models.scorer import Scorer

_DROPOUT_RANGE = 0.02, 0.1


class Pace(NamedTuple):
    """Factors on the model's settings."""

    network: float = 1
    embeddings: float = 1
    l2: float = 1


_AS_SET = Pace()


class Diverged(RankdError):
    pass


class Trainer:
    """Stage 2 learns together with the table. Once there is a stage 1, it is what is served, and the table is not."""

    batches: Batches

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        self.schema, self.config, self.periods = schema, config, 0
        self.seed()
        self.second, self.dropout = Stage(schema, config), Dropout(schema, {}, config.history_dropout)
        self.first: Stage | None = None
        self.table = EmbeddingTable(schema.reserved_rows, self.scorer.embedding.width)

    @property
    def scorer(self) -> Scorer:
        return (self.first or self.second).scorer

    @property
    def samples(self) -> Samples:
        return self.batches.samples

    def seed(self) -> None:
        """From the period, so that a run that was resumed goes on as one that was not."""
        self.random = np.random.default_rng([self.config.seed, self.periods])
        torch.manual_seed(int(self.random.integers(2**63)))

    def use(self, samples: Samples) -> None:
        """Also after a change of the schema or the vocabulary."""
        self.batches = Batches(samples, self.schema, self.table.vocabulary)

    def admit(self, groups: Index) -> None:
        self.table.admit(*count_ids(self.schema, self.samples, groups), self.config.min_count, self.periods)
        self.use(self.samples)

    def set_dropout(self, unseen: Index) -> None:
        """Unless it is set, each field's rate is how often these rows hold a value that the vocabulary lacks."""
        config, rates = self.config, {}
        for field in self.schema.fields:
            if field.type in ("category", "tags", "text"):
                met = float(np.clip(self.batches.unknown_rate(field, unseen), *_DROPOUT_RANGE))
                rates[field] = met if config.id_dropout is None else config.id_dropout
        self.dropout = Dropout(self.schema, rates, config.history_dropout)

    def learn(
        self,
        stage: Stage,
        groups: Index,
        batch_size: int,
        pace: Pace = _AS_SET,
        listeners: Sequence[Callable[[int], None]] = (),
    ) -> float:
        """One shuffled pass. Returns the mean loss.

        After each step, the listeners are told how many rows it had.
        """
        rates = self.config.learning_rate * pace.network, self.config.embedding_learning_rate * pace.embeddings
        dropout = self.dropout if stage is self.second else Dropout(self.schema, {}, self.config.history_dropout)
        unit, losses = np.float32(self.samples.weights[self.samples.rows_of(groups)].mean() or 1), []
        stage.train()
        for batch in self.batches.of(groups, batch_size, self.random):
            inputs, index = self.table.localise(dropout(batch.inputs, self.random))
            rows = self.table.weights[index].requires_grad_(stage is self.second)
            losses.append(stage.step(self._served(rows, index), inputs, self._targets(batch, unit), rates))
            if not np.isfinite(losses[-1]):
                raise Diverged(
                    "Training diverged: the loss is not finite. Lower learning_rate in the model's settings."
                )
            if rows.grad is not None:
                self.table.step(
                    index, rows.grad + self.table.penalty_gradient(index, self.config.l2 * pace.l2), rates[1]
                )
            for listener in listeners:
                listener(int(batch.mask.sum()))
        stage.eval()
        return float(np.mean(losses))

    def _served(self, rows: Tensor, index: Tensor | slice) -> Tensor:
        return self.table.with_keys(rows, index) if self.scorer.embedding.keyed else rows

    def _targets(self, batch: Batch, unit_weight: np.float32) -> Targets:
        samples, mask = self.samples, batch.mask.astype(np.float32)
        arrays = samples.labels[batch.rows], samples.weights[batch.rows] * mask / unit_weight, mask
        labels, weights, real = map(torch.from_numpy, arrays)
        return Targets(labels, weights, real, self._slots(batch.rows))

    def _slots(self, rows: Index) -> Tensor | None:
        if (positions := self.samples.positions) is None:
            return None
        return torch.from_numpy(np.nan_to_num(positions[rows].clip(0, POSITIONS - 1), nan=POSITIONS)).long()

    def position_terms(self, groups: Index) -> NDArray[np.float32]:
        """What their slots add to these rows' logits. Judged without it, a model gains by taking it for quality."""
        if (slots := self._slots(rows := self.samples.rows_of(groups))) is None:
            return np.zeros(len(rows), np.float32)
        terms = (self.first or self.second).position_bias.detach()[slots]
        return (terms - terms.mean()).numpy()

    @torch.no_grad()
    def whole_table(self) -> Tensor:
        return torch.cat([self.scorer.embedding.reserved_rows(), self._served(self.table.weights, slice(None))])

    def logits(self, groups: Index) -> NDArray[np.float32]:
        """Before calibration."""
        return self._run(self.scorer.eval().logits, groups)

    def scores(self, groups: Index) -> NDArray[np.float32]:
        return self._run(self.scorer.eval(), groups)

    @torch.no_grad()
    def _run(self, network: Callable[..., Any], groups: Index) -> NDArray[np.float32]:
        table = self.whole_table()
        return self.batches.score(groups, lambda inputs: network(table, tensors(inputs)).numpy())

    def calibrate(self, groups: Index, logits: NDArray[np.float32], inertia: float = 0) -> None:
        """On logits that the model gave these groups before it had learned from them.

        The present calibration counts for about `inertia` clicks.
        """
        if not np.isfinite(logits).all():
            raise Diverged("The model gives NaN scores; nothing was published.")
        rows = self.samples.rows_of(groups)
        weights = self.samples.weights[rows] / (self.samples.weights[rows].mean() or 1.0)
        present = self.scorer.calibration.tolist() if inertia else (1.0, 0.0)
        found = calibrate(logits, self.samples.labels[rows], weights, present, inertia)
        self.scorer.calibration.copy_(torch.tensor(found))

    def learned(self) -> list[Tensor]:
        """Stage 2's weights and statistics themselves, not copies. Admitting ids replaces the table's."""
        return [*self.second.state_dict().values(), self.table.weights]
