"""rankd: an online ranking service."""

from importlib import import_module
from typing import TYPE_CHECKING

from rankd.errors import InvalidRequest, RankdError

if TYPE_CHECKING:
    from rankd.ranking.ranker import Ranker

__all__ = ["InvalidRequest", "RankdError", "Ranker"]


def __getattr__(name: str) -> object:
    if name == "Ranker":  # lazily, so that the CLI starts without onnxruntime
        return import_module("rankd.ranking.ranker").Ranker
    raise AttributeError(f"module 'rankd' has no attribute {name!r}")
