"""Where a pass over some rows runs. The table stays in main memory, and only a batch's rows go to a GPU."""

import os

import torch

from rankd.errors import RankdError

_CPU_HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
_BFLOAT16_FROM = 50_000  # activations in a batch's first layer; with fewer, the conversions cost more than they save


def device_of(name: str) -> torch.device:
    """Under torchrun, each process takes a GPU of its own."""
    if name == "cpu":
        return torch.device(name)
    if not torch.cuda.is_available():
        raise RankdError(f'device is "cuda", but torch {torch.__version__} finds no GPU; set device = "cpu".')
    return torch.device(name, int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def bfloat16_gains(device: torch.device, activations: int) -> bool:
    has = _CPU_HAS_BFLOAT16 if device.type == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False)
    return has and activations >= _BFLOAT16_FROM
