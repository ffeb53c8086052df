"""rankd: an online ranking service."""

from importlib import import_module
from typing import TYPE_CHECKING

from rankd.errors import InvalidRequest, NotFound, RankdError, Unavailable

if TYPE_CHECKING:
    from rankd.client import AsyncClient, Client
    from rankd.ranking.ranker import Ranker

__all__ = ["AsyncClient", "Client", "InvalidRequest", "NotFound", "RankdError", "Ranker", "Unavailable"]
_LAZY = {"Ranker": "rankd.ranking.ranker", "Client": "rankd.client", "AsyncClient": "rankd.client"}


def __getattr__(name: str) -> object:
    if name in _LAZY:  # so that the CLI starts without onnxruntime
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'rankd' has no attribute {name!r}")
