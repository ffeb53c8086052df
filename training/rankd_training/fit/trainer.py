"""A model in training: its network, its embedding table, and one pass over some rows."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rankd.errors import RankdError
from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd_training.data.batches import Batch, Batches
from rankd_training.data.columns import Index
from rankd_training.data.samples import Samples
from rankd_training.data.statistics import count_ids
from rankd_training.fit.calibration import calibrate
from rankd_training.fit.dropout import Dropout
from rankd_training.fit.table import EmbeddingTable
from rankd_training.models.network import NetworkConfig
from rankd_training.models.scorer import Scorer

POSITIONS = 100  # later positions share the last term


def tensors(inputs: Inputs) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


class Trainer:
    def __init__(self, samples: Samples, schema: Schema, config: NetworkConfig, batch_size: int) -> None:
        torch.manual_seed(config.seed)
        self.samples, self.schema, self.config, self.batch_size = samples, schema, config, batch_size
        self.random = np.random.default_rng(config.seed)
        self.scorer = Scorer(schema, config)
        self.table = EmbeddingTable(schema.reserved_rows, self.scorer.embedding.width)
        self.batches = Batches(samples, schema, self.table.vocabulary)
        self.dropout = Dropout(schema, {}, config.history_dropout)
        # What a slot adds to a click, which serving leaves out. The last entry is for rows without a position.
        self.position_bias = nn.Parameter(torch.zeros(POSITIONS + 1))
        self.labels = samples.column("label").astype(np.float32)
        self.weights = np.ones(len(self.labels), np.float32)
        self._positions = None
        if "weight" in samples.rows.schema:
            self.weights = samples.column("weight").astype(np.float32)
        if "position" in samples.rows.schema:
            self._positions = (
                samples.rows["position"].clip(0, POSITIONS - 1).fill_null(POSITIONS).to_numpy().astype(int)
            )
        fast = [self.scorer.embedding.unknown, self.scorer.embedding.missing, self.position_bias]
        slow = [p for p in self.scorer.parameters() if not any(p is q for q in fast)]
        self._optimiser = torch.optim.Adam([{"params": slow}, {"params": fast}], fused=True)

    def admit(self, groups: Index) -> None:
        self.table.admit(*count_ids(self.schema, self.samples, groups), self.config.min_count)
        self.batches = Batches(self.samples, self.schema, self.table.vocabulary)

    def learn(self, groups: Index, pace: float, *listeners: Callable[[int], None]) -> float:
        """One shuffled pass at `pace` times the configured learning rates. Returns the mean loss.

        After each step, the listeners are told how many rows it had.
        """
        rates = self.config.learning_rate * pace, self.config.embedding_learning_rate * pace
        for parameters, rate in zip(self._optimiser.param_groups, rates, strict=True):
            parameters["lr"] = rate
        self.scorer.train()
        losses = []
        unit = float(self.weights[self.samples.rows_of(groups)].mean()) or 1.0
        for batch in self.batches.of(groups, self.batch_size, self.random):
            losses.append(self._step(batch, rates[1], unit))
            for listener in listeners:
                listener(int(batch.mask.sum()))
        self.scorer.eval()
        if not np.isfinite(loss := float(np.mean(losses))):
            raise RankdError("Training diverged: the loss is not finite. Lower learning_rate in the model's settings.")
        return loss

    def _step(self, batch: Batch, table_rate: float, unit_weight: float) -> float:
        inputs, index = self.table.localise(self.dropout(batch.inputs, self.random))
        rows = self.table.weights[index].requires_grad_()
        table = torch.cat([self.scorer.embedding.reserved_rows(), rows])
        logits = self.scorer.logits(table, tensors(inputs), torch.from_numpy(batch.mask).float())
        if self._positions is not None:
            logits = logits + self.position_bias[self._positions[batch.rows]]
        labels, weights = self.labels[batch.rows], self.weights[batch.rows] * batch.mask / np.float32(unit_weight)
        loss = binary_cross_entropy_with_logits(
            logits, torch.from_numpy(labels), torch.from_numpy(weights), reduction="sum"
        )
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        assert rows.grad is not None
        self.table.step(index, rows.grad + self.table.penalty_gradient(index, self.config.l2), table_rate)
        return loss.item() / int(batch.mask.sum())

    @torch.no_grad()
    def whole_table(self) -> Tensor:
        return torch.cat([self.scorer.embedding.reserved_rows(), self.table.weights])

    @torch.no_grad()
    def logits(self, groups: Index) -> NDArray[np.float32]:
        """Before calibration."""
        table, scorer = self.whole_table(), self.scorer.eval()
        return self.batches.score(groups, lambda inputs: scorer.logits(table, tensors(inputs)).numpy())

    @torch.no_grad()
    def scores(self, groups: Index) -> NDArray[np.float32]:
        table, scorer = self.whole_table(), self.scorer.eval()
        return self.batches.score(groups, lambda inputs: scorer(table, tensors(inputs)).numpy())

    def calibrate(self, groups: Index, logits: NDArray[np.float32]) -> None:
        """On logits that the model gave these groups before it had learned from them."""
        rows = self.samples.rows_of(groups)
        weights = self.weights[rows] / (self.weights[rows].mean() or 1.0)
        self.scorer.calibration.copy_(torch.tensor(calibrate(logits, self.labels[rows], weights)))

    def learned(self) -> list[Tensor]:
        """The weights and statistics themselves, not copies. Admitting ids replaces the table's."""
        return [*self.scorer.state_dict().values(), self.position_bias.data, self.table.weights]
