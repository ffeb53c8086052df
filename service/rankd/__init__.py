"""rankd: an online ranking service."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from rankd.errors import InvalidRequest, NotFound, RankdError, Unavailable

if TYPE_CHECKING:
    from rankd.client import AsyncClient, Client
    from rankd.ranking.ranker import Ranker

__all__ = ["AsyncClient", "Client", "InvalidRequest", "NotFound", "RankdError", "Ranker", "Unavailable"]
_LAZY = {"Ranker": "rankd.ranking.ranker", "Client": "rankd.client", "AsyncClient": "rankd.client"}

# onnxruntime reads this when it is imported. Without it, it writes a device id and queues a telemetry event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> object:
    if name == "Ranker" and sys.platform == "win32":
        raise ImportError("Ranker needs Linux or macOS. On Windows, use WSL, or call a service with rankd.Client.")
    if name in _LAZY:  # these are imported on first use, so that the CLI starts without onnxruntime
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'rankd' has no attribute {name!r}")
