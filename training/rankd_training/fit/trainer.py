"""A model in training: its networks and its embedding table, with the passes that train, score and calibrate them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.errors import RankdError
from rankd.features.encoder import Inputs
from rankd.features.schema import HASHED_TYPES, Schema
from rankd.memory import keep_freed_memory
from rankd_training.fit.calibration import calibrate, calibrate_regression
from rankd_training.fit.data_parallel import DataParallel
from rankd_training.fit.device import device_of
from rankd_training.fit.dropout import FeatureDropout
from rankd_training.fit.stage import Stage, tensors
from rankd_training.fit.table import EmbeddingTable, take_rows
from rankd_training.fit.targets import EpochTargets, informs_head, position_indices
from rankd_training.fit.widths import choose_widths
from rankd_training.io.columns import Index
from rankd_training.layers.fields import Fields
from rankd_training.models.network import NetworkConfig
from rankd_training.models.scorer import Scorer
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import Samples
from rankd_training.samples.statistics import count_ids

_ID_DROPOUT_RANGE = 0.02, 0.1  # the limits of a rate that is estimated from the data


class TrainingFactors(NamedTuple):
    """Multipliers on the config's two learning rates and on its L2 penalty, for one pass."""

    network: float = 1
    embeddings: float = 1
    l2: float = 1


_AS_CONFIGURED = TrainingFactors()


class Diverged(RankdError):
    """The loss or the scores are no longer finite."""


class Trainer:
    """Holds a model's embedding table and its one or two networks, and trains them on the samples given to `use`.

    `second` is stage 2, whose network learns together with the table. `first` is stage 1, which is added after the
    warm-up. It learns with the table frozen, and from then on its network is the one that is served.
    `online/two_stages.py` has their schedule.
    """

    batches: Batches

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        self.schema = schema
        self.config = config
        self.periods = 0  # how many periods it has learned
        self.seed()
        self.first: Stage | None = None
        self.second = Stage(schema, config)
        self.dropout = FeatureDropout(schema, {}, config.history_dropout)
        self.table = EmbeddingTable(schema.reserved_rows, self.scorer.depths)

    @property
    def _served_stage(self) -> Stage:
        return self.first or self.second

    @property
    def scorer(self) -> Scorer:
        """The network that would be served now."""
        return self._served_stage.scorer

    @property
    def samples(self) -> Samples:
        return self.batches.samples

    def seed(self) -> None:
        """Seed numpy and torch from the period's number, so that a resumed run goes on as an uninterrupted one."""
        self.random = np.random.default_rng([self.config.seed, self.periods])
        torch.manual_seed(int(self.random.integers(2**63)))

    def use(self, samples: Samples) -> None:
        """Make these the samples that `groups` refer to. Call it again after the schema or the vocabulary changes."""
        self.batches = Batches(samples, self.schema, self.table.vocabulary)

    def admit(self, groups: Index) -> None:
        """Add the groups' frequent ids to the vocabulary, and fit the rows' widths to the memory budget."""
        self.table.admit(*count_ids(self.schema, self.samples, groups), self.config.min_count, self.periods)
        depths = [*self.scorer.depths, -1] if self.scorer.embedding.keyed else self.scorer.depths  # a key is a column
        counts = self.table.counts[:, 0].numpy()
        self.table.set_widths(choose_widths(counts, depths, self.schema.reserved_rows, self.config.embedding_mb))
        self.use(self.samples)

    def set_dropout(self, unseen: Index) -> None:
        """Set each field's id dropout to its out-of-vocabulary rate in `unseen`, unless the config gives a rate."""
        config, rates = self.config, {}
        for field in self.schema.fields:
            if field.type in HASHED_TYPES:
                estimate = float(np.clip(self.batches.unknown_rate(field, unseen), *_ID_DROPOUT_RANGE))
                rates[field] = estimate if config.id_dropout is None else config.id_dropout
        self.dropout = FeatureDropout(self.schema, rates, config.history_dropout)

    @torch.no_grad()
    def prepare(self, groups: Index) -> None:
        """Initialise stage 2's heads, and let its network fit any part that gradients cannot, such as trees."""
        stage, regression = self.second, self.schema.heads[0].regression
        epoch = EpochTargets(self.samples, groups, 1, self.random)
        epoch.init_heads(stage)

        def batches() -> Iterator[tuple[Fields, Tensor, Tensor]]:
            table = self.whole_table()
            slope, offset = stage.scorer.calibration[:, 0]
            for batch in self.batches.of(groups, 4096):
                targets = epoch.for_batch(batch)
                labels, weights = targets.labels[:, :, 0], targets.weights[:, :, 0]
                if regression:
                    labels = (labels - offset) / slope
                yield stage.scorer.embedding(table, tensors(batch.inputs)), labels, weights

        stage.scorer.network.prepare(epoch.row_count, batches(), regression)

    def learn(
        self,
        stage: Stage,
        groups: Index,
        batch_size: int,
        factors: TrainingFactors = _AS_CONFIGURED,
        listeners: Sequence[Callable[[int], None]] = (),
        late: Collection[str] = (),
    ) -> float:
        """Train the stage for one shuffled pass over the groups, and return the mean loss.

        If `late` names some auxiliary heads, only those learn. After each step, the listeners are told how many rows
        it stood for before down-sampling.
        """
        config = self.config
        trains_table = stage is self.second
        embedding_rate = config.embedding_learning_rate * factors.embeddings
        learning_rates = config.learning_rate * factors.network, embedding_rate
        # Stage 1 meets unknown ids at their real rate, so it needs no id dropout.
        dropout = self.dropout if trains_table else FeatureDropout(self.schema, {}, config.history_dropout)
        # Each auxiliary head has one column of the table, right after the embedding.
        columns = slice(config.dim, config.dim + len(self.schema.heads) - 1) if late else slice(None)
        epoch = EpochTargets(self.samples, groups, config.keep_negatives, self.random, late)
        epoch.init_heads(stage)
        processes = DataParallel()
        losses = []
        keep_freed_memory()
        with stage.on(device_of(config.device)):
            stage.begin_pass(batch_size, config.bfloat16, late=bool(late))
            for whole_batch in self.batches.of(groups, batch_size, self.random, epoch.kept):
                batch = processes.shard(whole_batch._replace(inputs=dropout(whole_batch.inputs, self.random)))
                inputs, index = self.table.localise(batch.inputs)
                rows = take_rows(self.table.weights, index).requires_grad_(trains_table)
                losses.append(stage.step(self._as_served(rows, index), inputs, epoch.for_batch(batch), learning_rates))
                if not np.isfinite(losses[-1]):
                    raise Diverged(
                        "Training diverged: the loss is not finite. Lower learning_rate in the model's settings."
                    )
                if rows.grad is not None:
                    index, gradient = processes.sum_row_gradients(index, rows.grad)
                    self.table.step(index, gradient, embedding_rate, config.l2 * factors.l2, columns)
                for listener in listeners:
                    listener(round(whole_batch.mask.sum() / epoch.kept_share))
        stage.eval()
        return float(np.mean(losses or 0))

    def calibrate(
        self, groups: Index, logits: NDArray[np.float32], inertia: float = 0, only: Collection[str] = ()
    ) -> None:
        """Calibrate all heads, or `only` some, on logits that the model gave these groups before it learned them.

        The current calibration counts for about `inertia` clicks.
        """
        if not np.isfinite(logits).all():
            raise Diverged("The model gives NaN scores; nothing was published.")
        stage, rows = self._served_stage, self.samples.rows_of(groups)
        for k, head in enumerate(self.schema.heads):
            known = informs_head(self.samples, rows, k)
            if stage.units[k] and known.any() and (head.name in only or not only):
                labels, weights = self.samples.targets[rows[known], k], self.samples.weights[rows[known]]
                current = stage.scorer.calibration[:, k]
                solve = calibrate_regression if head.regression else calibrate
                fitted = solve(logits[known, k], labels, weights / (weights.mean() or 1), current.tolist(), inertia)
                current.copy_(torch.tensor(fitted))

    def logits(self, groups: Index) -> NDArray[np.float32]:
        """Return each head's logit before calibration, as [rows, H]."""
        return self._predict(self.scorer.eval().logits, groups)

    def heads(self, groups: Index) -> NDArray[np.float32]:
        """Return each head's prediction as it would be served, as [rows, H]."""
        return self._predict(self.scorer.eval(), groups)

    def scores(self, groups: Index) -> NDArray[np.float32]:
        """Return the main head's prediction for each row."""
        return self.heads(groups)[:, 0]

    @torch.no_grad()
    def heads_with_position_bias(self, groups: Index, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Turn the groups' logits into predictions at the positions where the rows were shown.

        Validation uses these. Without the positions, it would favour a model that mistakes position for quality.
        """
        stage = self._served_stage
        calibrated = stage.scorer.calibrated(torch.from_numpy(logits))
        if (positions := position_indices(self.samples, self.samples.rows_of(groups))) is not None:
            calibrated += stage.position_terms(positions, torch.ones(len(positions)))
        return stage.scorer.values(calibrated).numpy()

    def predictor(self) -> Callable[[Inputs], NDArray[np.float32]]:
        """Return a function from a batch's inputs to its heads [B, N, H]. It is valid until the model learns again."""
        scorer, table = self.scorer.eval(), self.whole_table()

        @torch.no_grad()
        def predict(inputs: Inputs) -> NDArray[np.float32]:
            return np.asarray(scorer(table, tensors(inputs)).numpy())

        return predict

    @torch.no_grad()
    def whole_table(self) -> Tensor:
        """Return a copy of the table as a bundle holds it, with the served network's reserved rows first."""
        return self._served_stage.table(self._as_served(self.table.weights, slice(None)))

    def trained_tensors(self) -> list[Tensor]:
        """Return stage 2's weights and statistics, and the table's weights, without copying them.

        Admitting ids or changing the device replaces these tensors.
        """
        return [*filter(Tensor.is_floating_point, self.second.state_dict().values()), self.table.weights]

    def _as_served(self, rows: Tensor, index: Tensor | slice) -> Tensor:
        return self.table.with_keys(rows, index) if self.scorer.embedding.keyed else rows

    @torch.no_grad()
    def _predict(self, network: Callable[..., Any], groups: Index) -> NDArray[np.float32]:
        stage, device = self._served_stage, device_of(self.config.device)

        def score(inputs: Inputs) -> Any:
            inputs, index = self.table.localise(inputs)
            table = stage.table(self._as_served(take_rows(self.table.weights, index), index))
            return network(table, tensors(inputs, device)).numpy(force=True)

        with stage.on(device):
            return self.batches.heads(groups, score)
