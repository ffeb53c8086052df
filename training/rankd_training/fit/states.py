"""Converting a trainer to named numpy arrays and back, for checkpoints and for undoing a period, without pickle."""

import json
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.features.schema import Schema
from rankd_training.fit.stage import Stage
from rankd_training.fit.trainer import Trainer
from rankd_training.models import network_class

Arrays = dict[str, NDArray[Any]]


class NetworkMismatch(Exception):
    """The saved weights do not fit the network that their settings build now, because its code has changed."""


def trainer_state(trainer: Trainer) -> Arrays:
    """Return a copy of the trainer's settings, its embedding table, and each stage's weights and optimiser state."""
    about = {"schema": trainer.schema.model_dump(), "config": trainer.config.model_dump(), "periods": trainer.periods}
    arrays = {f"table/{name}": array for name, array in trainer.table.state().items()}
    for prefix, stage in _stages(trainer).items():
        arrays |= {f"{prefix}/{name}": tensor.numpy() for name, tensor in stage.state_dict().items()}
        for name, parameter in stage.named_parameters():
            moments = stage.optimiser.state.get(parameter, {})
            arrays |= {f"{prefix}.adam/{name}/{key}": tensor.numpy() for key, tensor in moments.items()}
    copies = {name: array.copy() for name, array in arrays.items()}
    return {"trainer": np.frombuffer(json.dumps(about).encode(), np.uint8), **copies}


def restore_trainer(arrays: Arrays) -> Trainer:
    """Build the trainer that `trainer_state` saved. It needs `Trainer.use` before it can score or learn."""

    def under(prefix: str) -> Arrays:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    about = json.loads(arrays["trainer"].tobytes())
    config = network_class(about["config"]["type"]).Config.model_validate(about["config"])
    trainer = Trainer(Schema.model_validate(about["schema"]), config)
    trainer.periods = about["periods"]
    if under("first/"):
        trainer.first = Stage(trainer.schema, config)
    trainer.table.restore(under("table/"))
    for prefix, stage in _stages(trainer).items():
        weights = {name: torch.tensor(array) for name, array in under(f"{prefix}/").items()}
        if _shapes(weights) != _shapes(stage.state_dict()):
            raise NetworkMismatch
        stage.load_state_dict(weights)
        for name, parameter in stage.named_parameters():
            if moments := under(f"{prefix}.adam/{name}/"):
                stage.optimiser.state[parameter] = {key: torch.tensor(array) for key, array in moments.items()}
    return trainer


def _stages(trainer: Trainer) -> dict[str, Stage]:
    """Return the stages that the trainer has, by the prefix of their arrays."""
    return {"first": trainer.first, "second": trainer.second} if trainer.first else {"second": trainer.second}


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}
