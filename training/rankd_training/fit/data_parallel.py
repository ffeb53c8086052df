"""Data-parallel fitting under torchrun. Each process takes its share of every batch, and all make the same step."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from rankd_training.samples.batches import Batch


class DataParallel:
    """Of one, unless it was joined."""

    def __init__(self) -> None:
        joined = distributed.is_initialized()
        self.rank, self.size = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)

    def share(self, batch: Batch) -> Batch:
        """Every process makes the whole batch, so that the order and the hidden ids are those of one process."""
        own = slice(self.rank % len(batch.rows), None, self.size)
        return Batch({name: array[own] for name, array in batch.inputs.items()}, batch.rows[own], batch.mask[own])

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self.size > 1:
            own = [parameter for parameter in parameters if parameter.requires_grad]
            flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in own])
            distributed.all_reduce(flat)
            for parameter, part in zip(own, flat.split([p.numel() for p in own]), strict=True):
                parameter.grad = part.view_as(parameter)

    def sum_rows(self, index: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The table's rows that any process has used, each with the sum of its gradients."""
        if self.size == 1:
            return index, gradient
        distributed.all_reduce(most := index.new_tensor(len(index)), distributed.ReduceOp.MAX)
        every = index.new_empty(self.size * int(most))
        distributed.all_gather_into_tensor(every, torch.cat([index, index.new_full([int(most) - len(index)], -1)]))
        used = every[every >= 0].unique()
        total = gradient.new_zeros(len(used), gradient.shape[1]).index_copy_(
            0, torch.searchsorted(used, index), gradient
        )
        distributed.all_reduce(total)
        return used, total

    def agreed(self, value: float) -> float:
        """The first process's. Batch statistics differ a little between them, and so would their decisions."""
        if self.size > 1:
            distributed.broadcast(shared := torch.tensor(value, dtype=torch.float64), 0)
            return float(shared)
        return value


@contextmanager
def joining() -> Iterator[None]:
    """Inside, `DataParallel()` is the processes that torchrun started, if it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    distributed.init_process_group("gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def is_first() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"
