"""Fitting with early stopping, and catching up on the rows that were held out by time."""

from typing import TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from rankd.features.schema import Schema
from rankd_training.evaluate.metrics import log_loss, quality
from rankd_training.fit.averaging import WeightAverage, assign
from rankd_training.fit.data_parallel import DataParallel
from rankd_training.fit.trainer import Trainer
from rankd_training.io.columns import Index
from rankd_training.models import network_of
from rankd_training.models.network import NetworkConfig
from rankd_training.online.two_stages import learn_period, split_stages
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples
from rankd_training.samples.splits import DataSplit
from rankd_training.samples.statistics import fit_schema

_PATIENCE = 3  # epochs
_PERIODS = 8


class Epoch(TypedDict):
    loss: float
    validation_auc: float | None


def fit(
    samples: Samples, split: DataSplit, schema: Schema, config: NetworkConfig, progress: Progress
) -> tuple[Trainer, list[Epoch]]:
    """Keep the averaged weights of the epoch that does best on validation rows, and stop soon after it."""
    schema, rows = fit_schema(schema, samples, split.train), int(samples.sizes[split.train].sum())
    trainer, batch_size = Trainer(schema, config), config.batch_size or int(np.clip(rows // 200, 32, 4096))
    trainer.use(samples)
    trainer.admit(split.train)
    trainer.set_dropout(split.validation)
    if first := config.first_phase():
        progress.say(f"First phase: {first['type']}.")
        start, _ = fit(samples, split, schema, network_of(str(first["type"])).Config.model_validate(first), progress)
        trainer.table.weights.copy_(start.table.weights)
        trainer.scorer.embedding.load_state_dict(start.scorer.embedding.state_dict())
        trainer.table.narrow(trainer.table.widths[:, 0].int().numpy())
    trainer.prepare(split.train)
    average, labels = WeightAverage(trainer.learned, rows), samples.targets[samples.rows_of(split.validation)]
    epochs: list[Epoch] = []
    best, best_epoch, main = -np.inf, 0, schema.heads[0]
    while len(epochs) < min(config.epochs, best_epoch + _PATIENCE):
        with progress.bar(f"Epoch {len(epochs) + 1}", rows) as advance:
            loss = trainer.learn(trainer.second, split.train, batch_size, listeners=[advance, average.advance])
        with average.applied():
            logits = trainer.logits(split.validation)
            found = quality(schema.heads, labels, placed := trainer.placed(split.validation, logits))
            epochs.append(Epoch(loss=loss, validation_auc=None if main.regression else found.get(main.name)))
            overall = float(np.mean(list(found.values()))) if found else -log_loss(labels[:, 0], placed[:, 0])
            if (overall := DataParallel().agreed(overall)) > best or not best_epoch:
                best, best_epoch, best_logits = overall, len(epochs), logits
                best_weights = [tensor.clone() for tensor in trainer.learned()]
        progress.say(f"Epoch {len(epochs)}: loss {loss:.4f}{_described(schema, found)}")
    assign(trainer.learned(), best_weights)
    trainer.calibrate(split.validation, best_logits)
    return trainer, epochs


def _described(schema: Schema, found: dict[str, float]) -> str:
    parts = []
    for head in (head for head in schema.heads if head.name in found):
        value = f"R² {2 * found[head.name] - 1:.4f}" if head.regression else f"AUC {found[head.name]:.4f}"
        parts.append(f", validation {value}" + f" for {head.name}" * (len(schema.heads) > 1))
    return "".join(parts)


def catch_up(trainer: Trainer, groups: Index, progress: Progress, cut: int = 0) -> NDArray[np.float32]:
    """Learn the groups period by period in two stages, so that the newest users and items are known.

    Each period is scored before it is learned, with its new ids still unknown. Those scores set the calibration, and
    are returned as heads [rows, H]. A period begins after the moment `cut`, so that the rows after it are scored by a
    model that knows all before it.
    """
    split_stages(trainer)
    if not len(groups):
        return np.zeros((0, len(trainer.schema.heads)), np.float32)
    scored, periods = [], np.array_split(groups, min(_PERIODS, len(groups)))
    periods = [part for whole in periods for part in np.split(whole, [(trainer.samples.times[whole] <= cut).sum()])]
    with progress.bar("Catching up", int(trainer.samples.sizes[groups].sum())) as advance:
        for period in filter(len, periods):
            scored.append(trainer.logits(period))
            learn_period(trainer, period, advance)
    trainer.calibrate(groups, logits := np.concatenate(scored))
    with torch.no_grad():
        return trainer.scorer.values(trainer.scorer.calibrated(torch.from_numpy(logits))).numpy()
