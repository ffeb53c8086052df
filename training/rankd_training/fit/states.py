"""A trainer as named arrays, and back."""

import json
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankd.features.schema import Schema
from rankd_training.fit.stage import Stage
from rankd_training.fit.trainer import Trainer
from rankd_training.models import network_of

Arrays = dict[str, NDArray[Any]]


class NetworkMismatch(Exception):
    """The weights do not fit the network that their settings make now."""


def as_array(value: object) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def trainer_state(trainer: Trainer) -> Arrays:
    """A copy."""
    about = {"schema": trainer.schema.model_dump(), "config": trainer.config.model_dump(), "periods": trainer.periods}
    arrays = {f"table/{name}": array for name, array in trainer.table.state().items()}
    for prefix, stage in {"first": trainer.first, "second": trainer.second}.items():
        if stage:
            arrays |= {f"{prefix}/{name}": tensor.numpy() for name, tensor in stage.state_dict().items()}
            for name, parameter in stage.named_parameters():
                moments = stage.optimiser.state.get(parameter, {})
                arrays |= {f"{prefix}.adam/{name}/{key}": tensor.numpy() for key, tensor in moments.items()}
    return {"trainer": as_array(about)} | {name: array.copy() for name, array in arrays.items()}


def restore_trainer(arrays: Arrays) -> Trainer:
    def under(prefix: str) -> Arrays:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    about = json.loads(arrays["trainer"].tobytes())
    config = network_of(about["config"]["type"]).Config.model_validate(about["config"])
    trainer = Trainer(Schema.model_validate(about["schema"]), config)
    trainer.periods, trainer.first = about["periods"], Stage(trainer.schema, config) if under("first/") else None
    trainer.table.restore(under("table/"))
    for prefix, stage in {"first": trainer.first, "second": trainer.second}.items():
        if stage:
            weights = {name: torch.tensor(array) for name, array in under(f"{prefix}/").items()}
            if _shapes(weights) != _shapes(stage.state_dict()):
                raise NetworkMismatch
            stage.load_state_dict(weights)
            for name, parameter in stage.named_parameters():
                if moments := under(f"{prefix}.adam/{name}/"):
                    stage.optimiser.state[parameter] = {key: torch.tensor(array) for key, array in moments.items()}
    return trainer


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}
