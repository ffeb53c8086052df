"""A network in training, with its optimiser."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rankd.features.encoder import Inputs
from rankd.features.schema import Schema
from rankd_training.layers.mlp import MLP
from rankd_training.models.network import NetworkConfig
from rankd_training.models.scorer import Scorer

POSITIONS = 100  # later positions share the last term
_HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
_BFLOAT16_FROM = 50_000  # activations in a batch's first layer; with fewer, the conversions cost more than they save


class Targets(NamedTuple):
    """Each [B, N]."""

    labels: Tensor
    weights: Tensor
    mask: Tensor
    positions: Tensor | None  # POSITIONS for a row without one


def tensors(inputs: Inputs) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


class Stage(nn.Module):
    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__()
        self.scorer = Scorer(schema, config)
        self.bfloat16 = config.bfloat16
        self.position_bias = nn.Parameter(torch.zeros(POSITIONS + 1))  # what a slot adds to a click
        fast = [self.scorer.embedding.unknown, self.scorer.embedding.missing, self.position_bias]
        slow = [p for p in self.scorer.parameters() if not any(p is q for q in fast)]
        self.optimiser = torch.optim.Adam([{"params": slow}, {"params": fast}], fused=True)

    def step(self, rows: Tensor, inputs: Inputs, targets: Targets, rates: tuple[float, float]) -> float:
        """Learn one batch, whose ids have these rows. `rates` are the network's and the embeddings'."""
        table = torch.cat([self.scorer.embedding.reserved_rows(), rows])
        penalties: list[Tensor] = []
        for mlp in (module for module in self.modules() if isinstance(module, MLP)):
            gains = _HAS_BFLOAT16 and targets.mask.numel() * len(mlp.weights[0]) >= _BFLOAT16_FROM
            mlp.bfloat16 = gains if self.bfloat16 is None else self.bfloat16
        logits = self.scorer.calibrated(self.scorer.logits(table, tensors(inputs), targets.mask, penalties))
        if targets.positions is not None:  # less its mean: serving leaves it out, and should score the average slot
            bias = self.position_bias[targets.positions]
            logits = logits + bias - (bias * targets.mask).sum() / targets.mask.sum()
        loss = binary_cross_entropy_with_logits(logits, targets.labels, targets.weights, reduction="sum")
        self.optimiser.zero_grad()
        (loss + sum(penalties) * targets.mask.sum()).backward()
        for parameters, rate in zip(self.optimiser.param_groups, rates, strict=True):
            parameters["lr"] = rate
        self.optimiser.step()
        return loss.item() / float(targets.mask.sum())
