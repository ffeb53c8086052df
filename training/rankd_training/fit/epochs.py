"""Fitting a model over several epochs, with weight averaging and early stopping."""

from typing import TypedDict

import numpy as np

from rankd.features.schema import Schema
from rankd_training.evaluate.metrics import log_loss, quality
from rankd_training.fit.averaging import WeightAverage, copy_weights
from rankd_training.fit.data_parallel import DataParallel
from rankd_training.fit.trainer import Trainer
from rankd_training.models import network_class
from rankd_training.models.network import NetworkConfig
from rankd_training.progress import Progress
from rankd_training.samples.dataset import Samples
from rankd_training.samples.splits import DataSplit
from rankd_training.samples.statistics import fit_schema

_PATIENCE = 3  # training stops after so many epochs without a better validation result


class Epoch(TypedDict):
    """One epoch's results, as the manifest and `rankd train --json` show them."""

    loss: float
    validation_auc: float | None


def fit(
    samples: Samples, split: DataSplit, schema: Schema, config: NetworkConfig, progress: Progress
) -> tuple[Trainer, list[Epoch]]:
    """Train a new model, and return it calibrated, with the averaged weights of its best epoch on validation rows."""
    schema = fit_schema(schema, samples, split.train)
    rows = int(samples.sizes[split.train].sum())
    batch_size = config.batch_size or int(np.clip(rows // 200, 32, 4096))
    trainer = Trainer(schema, config)
    trainer.use(samples)
    trainer.admit(split.train)
    trainer.set_dropout(split.validation)
    _pretrain_embeddings(trainer, split, progress)
    trainer.prepare(split.train)

    average = WeightAverage(trainer.trained_tensors, rows)
    main_head = schema.heads[0]
    labels = samples.targets[samples.rows_of(split.validation)]
    epochs: list[Epoch] = []
    best_result, best_epoch = -np.inf, 0
    while len(epochs) < min(config.epochs, best_epoch + _PATIENCE):
        with progress.bar(f"Epoch {len(epochs) + 1}", rows) as advance:
            loss = trainer.learn(trainer.second, split.train, batch_size, listeners=[advance, average.advance])
        with average.applied():
            logits = trainer.logits(split.validation)
            heads = trainer.heads_with_position_bias(split.validation, logits)
            qualities = quality(schema.heads, labels, heads)
            auc = None if main_head.regression else qualities.get(main_head.name)
            epochs.append(Epoch(loss=loss, validation_auc=auc))
            # Where the validation rows all have one label, there is no AUC, and log loss decides.
            result = float(np.mean(list(qualities.values()))) if qualities else -log_loss(labels[:, 0], heads[:, 0])
            result = DataParallel().broadcast(result)
            if result > best_result or not best_epoch:
                best_result, best_epoch, best_logits = result, len(epochs), logits
                best_weights = [tensor.clone() for tensor in trainer.trained_tensors()]
        progress.say(f"Epoch {len(epochs)}: loss {loss:.4f}{_describe_validation(schema, qualities)}")
    copy_weights(trainer.trained_tensors(), best_weights)
    trainer.calibrate(split.validation, best_logits)
    return trainer, epochs


def _pretrain_embeddings(trainer: Trainer, split: DataSplit, progress: Progress) -> None:
    """If the model starts from another one's embeddings, as FNN does from an FM's, fit that one and copy them."""
    settings = trainer.config.pretraining_settings()
    if not settings:
        return
    progress.say(f"First phase: {settings['type']}.")
    config = network_class(str(settings["type"])).Config.model_validate(settings)
    pretrained, _ = fit(trainer.samples, split, trainer.schema, config, progress)
    trainer.table.weights.copy_(pretrained.table.weights)
    trainer.scorer.embedding.load_state_dict(pretrained.scorer.embedding.state_dict())
    trainer.table.set_widths(trainer.table.widths[:, 0].int().numpy())  # the copy has filled the narrow rows


def _describe_validation(schema: Schema, qualities: dict[str, float]) -> str:
    text = ""
    for head in schema.heads:
        if head.name in qualities:
            value = qualities[head.name]
            text += f", validation R² {2 * value - 1:.4f}" if head.regression else f", validation AUC {value:.4f}"
            if len(schema.heads) > 1:
                text += f" for {head.name}"
    return text
