"""Choosing the device and the precision. The embedding table stays in main memory; only a batch's rows go to a GPU."""

import os

import torch

from rankd.errors import RankdError

_CPU_HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
_BFLOAT16_MIN_ACTIVATIONS = 50_000  # in a batch's first layer; with fewer, the conversions cost more than they save


def device_of(name: str) -> torch.device:
    """Return the device for "cpu" or "cuda". Under torchrun, each process takes a GPU of its own."""
    if name == "cpu":
        return torch.device(name)
    if not torch.cuda.is_available():
        raise RankdError(f'device is "cuda", but torch {torch.__version__} finds no GPU; set device = "cpu".')
    return torch.device(name, int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def bfloat16_is_faster(device: torch.device, activations: int) -> bool:
    """Whether the device computes in bfloat16 natively, and a layer with so many activations gains from that."""
    native = _CPU_HAS_BFLOAT16 if device.type == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False)
    return native and activations >= _BFLOAT16_MIN_ACTIVATIONS
