"""A model in training: its networks, its embedding table, and one pass over some rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.errors import RankdError
from rankd.features.encoder import Inputs
from rankd.features.schema import HASHED, Schema
from rankd.memory import keep_freed_memory
from rankd_training.fit.calibration import calibrate, rescale
from rankd_training.fit.data_parallel import DataParallel
from rankd_training.fit.device import device_of
from rankd_training.fit.dropout import FeatureDropout
from rankd_training.fit.stage import Stage, tensors
from rankd_training.fit.table import EmbeddingTable, take
from rankd_training.fit.targets import EpochTargets, own_rows, slots
from rankd_training.fit.widths import choose_widths
from rankd_training.io.columns import Index
from rankd_training.layers.fields import Fields
from rankd_training.models.network import NetworkConfig
from rankd_training.models.scorer import Scorer
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import Samples
from rankd_training.samples.statistics import count_ids

_DROPOUT_RANGE = 0.02, 0.1


class TrainingFactors(NamedTuple):
    """Factors on the model's settings."""

    network: float = 1
    embeddings: float = 1
    l2: float = 1


_AS_SET = TrainingFactors()


class Diverged(RankdError):
    pass


class Trainer:
    """Stage 2 learns together with the table. Once there is a stage 1, it is what is served, and the table is not."""

    batches: Batches

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        self.schema, self.config, self.periods = schema, config, 0
        self.seed()
        self.second, self.dropout = Stage(schema, config), FeatureDropout(schema, {}, config.history_dropout)
        self.first: Stage | None = None
        self.table = EmbeddingTable(schema.reserved_rows, self.scorer.depths)

    @property
    def _serving(self) -> Stage:
        return self.first or self.second

    @property
    def scorer(self) -> Scorer:
        return self._serving.scorer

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
        depths, budget = [*self.scorer.depths, *[-1] * self.scorer.embedding.keyed], self.config.embedding_mb
        widths = choose_widths(self.table.counts[:, 0].numpy(), depths, self.schema.reserved_rows, budget)
        self.table.narrow(widths)
        self.use(self.samples)

    def set_dropout(self, unseen: Index) -> None:
        """Unless it is set, each field's rate is how often these rows hold a value that the vocabulary lacks."""
        config, rates = self.config, {}
        for field in self.schema.fields:
            if field.type in HASHED:
                met = float(np.clip(self.batches.unknown_rate(field, unseen), *_DROPOUT_RANGE))
                rates[field] = met if config.id_dropout is None else config.id_dropout
        self.dropout = FeatureDropout(self.schema, rates, config.history_dropout)

    @torch.no_grad()
    def prepare(self, groups: Index) -> None:
        """Let stage 2's network fit what gradients cannot."""
        stage, lesson = self.second, EpochTargets(self.samples, groups, 1, self.random)
        lesson.introduce(stage)

        def batches() -> Iterator[tuple[Fields, Tensor, Tensor]]:
            table, (slope, offset) = self.whole_table(), stage.scorer.calibration[:, 0]
            for batch in self.batches.of(groups, 4096):
                labels, weights = (x[:, :, 0] for x in lesson.targets(batch)[:2])
                labels = (labels - offset) / slope if self.schema.heads[0].regression else labels
                yield stage.scorer.embedding(table, tensors(batch.inputs)), labels, weights

        stage.scorer.network.prepare(lesson.rows, batches(), self.schema.heads[0].regression)

    def learn(
        self,
        stage: Stage,
        groups: Index,
        batch_size: int,
        pace: TrainingFactors = _AS_SET,
        listeners: Sequence[Callable[[int], None]] = (),
        late: Collection[str] = (),
    ) -> float:
        """One shuffled pass, for all heads or only for the `late` ones. Returns the mean loss.

        After each step, the listeners are told how many rows it stood for.
        """
        config, losses = self.config, []
        rates = config.learning_rate * pace.network, config.embedding_learning_rate * pace.embeddings
        dropout = self.dropout if stage is self.second else FeatureDropout(self.schema, {}, config.history_dropout)
        lesson = EpochTargets(self.samples, groups, config.keep_negatives, self.random, late)
        lesson.introduce(stage)
        columns = slice(config.dim, config.dim + len(self.schema.heads) - 1) if late else slice(None)
        team = DataParallel()
        keep_freed_memory()
        with stage.on(device_of(config.device)):
            stage.begin(batch_size, config.bfloat16, late=bool(late))
            for whole in self.batches.of(groups, batch_size, self.random, lesson.keep):
                batch = team.share(whole._replace(inputs=dropout(whole.inputs, self.random)))
                inputs, index = self.table.localise(batch.inputs)
                rows = take(self.table.weights, index).requires_grad_(stage is self.second)
                losses.append(stage.step(self._served(rows, index), inputs, lesson.targets(batch), rates))
                if not np.isfinite(losses[-1]):
                    raise Diverged(
                        "Training diverged: the loss is not finite. Lower learning_rate in the model's settings."
                    )
                if rows.grad is not None:
                    self.table.step(*team.sum_rows(index, rows.grad), rates[1], config.l2 * pace.l2, columns)
                for listener in listeners:
                    listener(round(whole.mask.sum() / lesson.share))
        stage.eval()
        return float(np.mean(losses or 0))

    def _served(self, rows: Tensor, index: Tensor | slice) -> Tensor:
        return self.table.with_keys(rows, index) if self.scorer.embedding.keyed else rows

    @torch.no_grad()
    def placed(self, groups: Index, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The heads in these rows' own slots. Judged without them, a model gains by taking a slot for quality."""
        stage = self._serving
        found = stage.scorer.calibrated(torch.from_numpy(logits))
        if (positions := slots(self.samples, self.samples.rows_of(groups))) is not None:
            found += stage.position_terms(positions, torch.ones(len(positions)))
        return stage.scorer.values(found).numpy()

    @torch.no_grad()
    def whole_table(self) -> Tensor:
        return self._serving.table(self._served(self.table.weights, slice(None)))

    def logits(self, groups: Index) -> NDArray[np.float32]:
        """[rows, H], before calibration."""
        return self._run(self.scorer.eval().logits, groups)

    def heads(self, groups: Index) -> NDArray[np.float32]:
        return self._run(self.scorer.eval(), groups)

    def scores(self, groups: Index) -> NDArray[np.float32]:
        """The main head's."""
        return self.heads(groups)[:, 0]

    @torch.no_grad()
    def _run(self, network: Callable[..., Any], groups: Index) -> NDArray[np.float32]:
        stage, device = self._serving, device_of(self.config.device)

        def score(inputs: Inputs) -> Any:
            inputs, index = self.table.localise(inputs)
            table = stage.table(self._served(take(self.table.weights, index), index))
            return network(table, tensors(inputs, device)).numpy(force=True)

        with stage.on(device):
            return self.batches.heads(groups, score)

    def calibrate(
        self, groups: Index, logits: NDArray[np.float32], inertia: float = 0, only: Collection[str] = ()
    ) -> None:
        """On logits that the model gave these groups before it had learned from them.

        The present calibration counts for about `inertia` clicks.
        """
        if not np.isfinite(logits).all():
            raise Diverged("The model gives NaN scores; nothing was published.")
        stage, rows = self._serving, self.samples.rows_of(groups)
        for k, head in enumerate(self.schema.heads):
            known = own_rows(self.samples, rows, k)
            if stage.units[k] and known.any() and (head.name in only or not only):
                weights, present = self.samples.weights[rows[known]], stage.scorer.calibration[:, k]
                data = logits[known, k], self.samples.targets[rows[known], k], weights / (weights.mean() or 1)
                present.copy_(
                    torch.tensor((rescale if head.regression else calibrate)(*data, present.tolist(), inertia))
                )

    def learned(self) -> list[Tensor]:
        """Stage 2's weights and statistics themselves. Admitting ids or changing the device replaces them."""
        return [*filter(Tensor.is_floating_point, self.second.state_dict().values()), self.table.weights]
