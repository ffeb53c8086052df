"""A network in training, with its optimiser."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd_training.fit.data_parallel import DataParallel
from rankd_training.fit.device import bfloat16_gains
from rankd_training.layers.mlp import MLP
from rankd_training.layers.precision import bfloat16_products
from rankd_training.models.network import NetworkConfig
from rankd_training.models.scorer import Scorer, logit_of_both

POSITIONS = 100  # later positions share the last term


class BatchTargets(NamedTuple):
    labels: Tensor  # [B, N, H]
    weights: Tensor  # [B, N, H], 0 for padding and for a label that is not known
    mask: Tensor  # [B, N]
    positions: Tensor | None  # [B, N], POSITIONS for a row without one
    shift: float = 0  # what dropping negatives has added to a click's logit

    def to(self, device: torch.device) -> BatchTargets:
        return BatchTargets._make(x.to(device) if isinstance(x, Tensor) else x for x in self)


def tensors(inputs: Inputs, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}


class Stage(nn.Module):
    units: Tensor  # [H]: each label's standard deviation; 0 until it has been met

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__()
        self.scorer = Scorer(schema, config)
        self.position_bias = nn.Parameter(torch.zeros(POSITIONS + 1, len(schema.heads)))  # what a slot adds
        self.register_buffer("units", torch.zeros(len(schema.heads)))
        fast = [self.scorer.embedding.unknown, self.scorer.embedding.missing, self.position_bias]
        slow = [p for p in self.scorer.parameters() if not any(p is q for q in fast)]
        self.optimiser = torch.optim.Adam([{"params": slow}, {"params": fast}], fused=True)

    @property
    def device(self) -> torch.device:
        return self.units.device

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Inside, the network, its optimiser and the constants that layers make are there. Outside, on the CPU."""
        if device.type == "cpu":
            yield
            return
        try:
            self._move(device)
            with device:
                yield
        finally:
            self._move(torch.device("cpu"))

    def _move(self, device: torch.device) -> None:
        self.to(device)
        for moments in self.optimiser.state.values():
            moments.update({name: tensor.to(device) for name, tensor in moments.items()})

    def init_head(self, head: int, labels: NDArray[np.float32]) -> None:
        """A head's first labels give it its units, and its start at their mean."""
        if self.units[head] or len(labels) < 2 or labels.min() == labels.max():
            return
        self.units[head], mean = float(labels.std(dtype=np.float64)), float(labels.mean(dtype=np.float64))
        if self.scorer.heads[head].regression:
            self.scorer.calibration[:, head] = torch.tensor([self.units[head], mean])
        elif head:
            self.scorer.calibration[1, head] = math.log(mean / (1 - mean))

    def begin(self, batch_size: int, bfloat16: bool | None, *, late: bool) -> None:
        """A `late` pass has only labels of long ago, and so it leaves all but the further heads as they are."""
        learning = (self.scorer.further if late else None) or self
        self.eval().requires_grad_(False)
        learning.train().requires_grad_(True)
        widest = max((len(module.weights[0]) for module in self.modules() if isinstance(module, MLP)), default=0)
        self._halved = bfloat16_gains(self.device, batch_size * widest) if bfloat16 is None else bfloat16

    def table(self, rows: Tensor) -> Tensor:
        """The network's own rows, and then these."""
        return torch.cat([self.scorer.embedding.reserved_rows(), rows.to(self.device)])

    def step(self, rows: Tensor, inputs: Inputs, targets: BatchTargets, rates: tuple[float, float]) -> float:
        """Learn one batch, whose ids have these rows. `rates` are the network's and the embeddings'."""
        table, targets = self.table(rows), targets.to(self.device)
        penalties: list[Tensor] = []
        with bfloat16_products(self._halved):
            logits = self.scorer.calibrated(
                self.scorer.logits(table, tensors(inputs, self.device), targets.mask, penalties)
            )
        if targets.positions is not None:
            logits = logits + self.position_terms(targets.positions, targets.mask)
        loss = sum((self._loss(k, logits, targets) for k in range(logits.shape[2])), logits.new_zeros(()))
        self.optimiser.zero_grad()
        (loss + sum(penalties) * targets.mask.sum()).backward()
        DataParallel().sum_gradients(self.parameters())
        for parameters, rate in zip(self.optimiser.param_groups, rates, strict=True):
            parameters["lr"] = rate
        self.optimiser.step()
        return loss.item() / float(targets.mask.sum())

    def position_terms(self, positions: Tensor, mask: Tensor) -> Tensor:
        """[·, H], less their mean: serving leaves them out, and should score the average slot."""
        regression = torch.tensor([head.regression for head in self.scorer.heads])
        bias = self.position_bias[positions] * torch.where(regression, self.units, 1)
        return bias - (bias * mask.unsqueeze(-1)).flatten(0, -2).sum(0) / mask.sum()

    def _loss(self, k: int, logits: Tensor, targets: BatchTargets) -> Tensor:
        head, own, click = self.scorer.heads[k], logits[:, :, k], logits[:, :, 0] + targets.shift
        labels, weights = targets.labels[:, :, k], targets.weights[:, :, k]
        if head.regression:
            return (weights * ((own - labels) / (float(self.units[k]) or math.inf)).square()).sum() / 2
        own = logit_of_both(click, own) if head.after_click else own if k else click
        return binary_cross_entropy_with_logits(own, labels, weights, reduction="sum")
