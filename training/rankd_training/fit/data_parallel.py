"""Data-parallel fitting under torchrun. Each process takes its share of every batch, and all make the same step."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from rankd_training.samples.batches import Batch


class DataParallel:
    """The torchrun processes inside `process_group()`, and a single process outside it."""

    def __init__(self) -> None:
        joined = distributed.is_initialized()
        self.rank, self.size = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)

    def shard(self, batch: Batch) -> Batch:
        """Return this process's share of the batch.

        Every process builds the whole batch, so that the order and the feature dropout are those of a single process.
        """
        own = slice(self.rank % len(batch.rows), None, self.size)
        return Batch({name: array[own] for name, array in batch.inputs.items()}, batch.rows[own], batch.mask[own])

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        """All-reduce the network's gradients, in one message."""
        if self.size > 1:
            own = [parameter for parameter in parameters if parameter.requires_grad]
            flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in own])
            distributed.all_reduce(flat)
            for parameter, part in zip(own, flat.split([p.numel() for p in own]), strict=True):
                parameter.grad = part.view_as(parameter)

    def sum_row_gradients(self, index: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding rows that any process has used, each with the sum of its gradients."""
        if self.size == 1:
            return index, gradient
        longest = index.new_tensor(len(index))
        distributed.all_reduce(longest, distributed.ReduceOp.MAX)
        padded = torch.cat([index, index.new_full([int(longest) - len(index)], -1)])  # all_gather needs equal lengths
        gathered = index.new_empty(self.size * int(longest))
        distributed.all_gather_into_tensor(gathered, padded)
        used = gathered[gathered >= 0].unique()
        total = gradient.new_zeros(len(used), gradient.shape[1])
        total.index_copy_(0, torch.searchsorted(used, index), gradient)
        distributed.all_reduce(total)
        return used, total

    def broadcast(self, value: float) -> float:
        """Return the main process's value. Batch statistics differ between processes, and so would their decisions."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64)
        distributed.broadcast(shared, 0)
        return float(shared)


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other processes that torchrun started, for the length of the block. Outside torchrun it does nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    distributed.init_process_group("gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def is_main_process() -> bool:
    """Whether this process has rank 0 under torchrun, or runs alone."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"
