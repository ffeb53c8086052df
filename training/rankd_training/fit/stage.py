"""One network in training, with its optimiser, its position bias and its loss.

Shapes: `B` requests, `N` candidates of a request, `H` heads.
"""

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
from rankd_training.fit.device import bfloat16_is_faster
from rankd_training.layers.mlp import MLP
from rankd_training.layers.precision import bfloat16_products
from rankd_training.models.network import NetworkConfig
from rankd_training.models.scorer import Scorer, joint_logit

POSITIONS = 100  # so many positions have a bias term of their own, and later ones share the last


class BatchTargets(NamedTuple):
    """What the loss needs for one batch, besides the network's inputs."""

    labels: Tensor  # [B, N, H]
    weights: Tensor  # [B, N, H], 0 for padding and for a label that is not known
    mask: Tensor  # [B, N], 0 for padding
    positions: Tensor | None  # [B, N], POSITIONS for a row without one
    downsampling_shift: float = 0  # what negative down-sampling has added to a click's logit

    def to(self, device: torch.device) -> BatchTargets:
        return BatchTargets._make(x.to(device) if isinstance(x, Tensor) else x for x in self)


def tensors(inputs: Inputs, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Convert the encoder's arrays to tensors on the device."""
    return {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}


class Stage(nn.Module):
    """One of a trainer's two networks. The embedding table lies outside, since both stages share it."""

    units: Tensor  # [H]: each label's standard deviation; 0 until `init_head` has seen that label

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__()
        self.scorer = Scorer(schema, config)
        # What being shown at each position adds to each head's logit. It is learned here, and left out in serving.
        self.position_bias = nn.Parameter(torch.zeros(POSITIONS + 1, len(schema.heads)))
        self.register_buffer("units", torch.zeros(len(schema.heads)))
        # These are looked up as embeddings are, and so they take the embeddings' learning rate.
        embeddings = [self.scorer.embedding.unknown, self.scorer.embedding.missing, self.position_bias]
        network = [p for p in self.scorer.parameters() if not any(p is q for q in embeddings)]
        self.optimiser = torch.optim.Adam([{"params": network}, {"params": embeddings}], fused=True)

    @property
    def device(self) -> torch.device:
        return self.units.device

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Move the network and its optimiser to the device for the block, and make new tensors there too."""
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
        """Set the head's scale and bias from its first labels that differ. Later calls change nothing."""
        if self.units[head] or len(labels) < 2 or labels.min() == labels.max():
            return
        self.units[head] = float(labels.std(dtype=np.float64))
        mean = float(labels.mean(dtype=np.float64))
        if self.scorer.heads[head].regression:
            self.scorer.calibration[:, head] = torch.tensor([self.units[head], mean])
        elif head:
            self.scorer.calibration[1, head] = math.log(mean / (1 - mean))

    def begin_pass(self, batch_size: int, bfloat16: bool | None, *, late: bool) -> None:
        """Choose which parameters learn, and the precision if `bfloat16` is None.

        A `late` pass has only old rows with their late labels, so it freezes all but the auxiliary heads.
        """
        learning = (self.scorer.further if late else None) or self
        self.eval().requires_grad_(False)
        learning.train().requires_grad_(True)
        widest = max((len(module.weights[0]) for module in self.modules() if isinstance(module, MLP)), default=0)
        self._use_bfloat16 = bfloat16_is_faster(self.device, batch_size * widest) if bfloat16 is None else bfloat16

    def table(self, rows: Tensor) -> Tensor:
        """Return the table that the network reads: its own reserved rows, such as the unknown ones, and then `rows`."""
        return torch.cat([self.scorer.embedding.reserved_rows(), rows.to(self.device)])

    def step(self, rows: Tensor, inputs: Inputs, targets: BatchTargets, learning_rates: tuple[float, float]) -> float:
        """Take one optimiser step on a batch whose ids have the embeddings `rows`, and return the loss per row.

        `learning_rates` are the network's and the embeddings'. The gradient of `rows` is left for the table to apply.
        """
        table = self.table(rows)
        targets = targets.to(self.device)
        penalties: list[Tensor] = []
        with bfloat16_products(self._use_bfloat16):
            logits = self.scorer.logits(table, tensors(inputs, self.device), targets.mask, penalties)
            logits = self.scorer.calibrated(logits)
        if targets.positions is not None:
            logits = logits + self.position_terms(targets.positions, targets.mask)
        loss = sum((self._head_loss(k, logits, targets) for k in range(logits.shape[2])), logits.new_zeros(()))
        self.optimiser.zero_grad()
        (loss + sum(penalties) * targets.mask.sum()).backward()
        DataParallel().sum_gradients(self.parameters())
        for parameters, rate in zip(self.optimiser.param_groups, learning_rates, strict=True):
            parameters["lr"] = rate
        self.optimiser.step()
        return loss.item() / float(targets.mask.sum())

    def position_terms(self, positions: Tensor, mask: Tensor) -> Tensor:
        """Return each row's position bias [..., H], centred on 0, so that serving scores the average position."""
        regression = torch.tensor([head.regression for head in self.scorer.heads])
        bias = self.position_bias[positions] * torch.where(regression, self.units, 1)
        return bias - (bias * mask.unsqueeze(-1)).flatten(0, -2).sum(0) / mask.sum()

    def _head_loss(self, k: int, logits: Tensor, targets: BatchTargets) -> Tensor:
        """Return head k's summed loss: squared error in standard units for a regression, and otherwise log loss."""
        head, output = self.scorer.heads[k], logits[:, :, k]
        click = logits[:, :, 0] + targets.downsampling_shift
        labels, weights = targets.labels[:, :, k], targets.weights[:, :, k]
        if head.regression:
            return (weights * ((output - labels) / (float(self.units[k]) or math.inf)).square()).sum() / 2
        if head.after_click:
            output = joint_logit(click, output)  # as in ESMM, it is trained on all impressions, through the click
        elif k == 0:
            output = click
        return binary_cross_entropy_with_logits(output, labels, weights, reduction="sum")
